from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
from rasterio.crs import CRS

from imagery import DataError, VectorWriter, read_vectors

UTM = "EPSG:32631"
FIELDS = {"score": float, "class": str}


def houses(*numbers):
    return [shapely.box(500_000 + 20 * n, 4e6, 500_010.1 + 20 * n, 4e6 + 10) for n in numbers]


def write(address, numbers, scene="a", crs=UTM):
    with VectorWriter(address, crs, FIELDS, scene=scene) as writer:
        writer.write(houses(*numbers), {"score": np.array(numbers) / 10, "class": "house"})


def rows(db):
    return db.sql("SELECT mansard_scene, round(score * 10)::int FROM t ORDER BY 1, 2")


def test_odd_names_and_values_come_back(db, monkeypatch):
    monkeypatch.setattr("imagery.postgis.writing.ROWS_HELD", 2)
    db.sql('CREATE SCHEMA "A b"')
    texts = ["a\tb\n\\N", "'); DROP TABLE t; --", "café %s"]
    values = {'my "text" %s': texts, "n": [1, -1, 2**40], "x {}": [0.1, np.nan, 1 / 3], "order": [True, False, True]}
    address = db('A b.t"; %s', geometry="The shape")
    for _ in range(2):
        with VectorWriter(
            address, UTM, dict(zip(values, (str, int, float, bool), strict=True)), scene="it's"
        ) as writer:
            writer.write(houses(0, 1, 2), values)
    *columns, wkb, srids = zip(
        *db.sql(
            """SELECT "my ""text"" %s", n, "x {}", "order", ST_AsBinary("The shape"), ST_SRID("The shape")
            FROM "A b"."t""; %s" ORDER BY fid"""
        ),
        strict=True,
    )
    assert list(map(list, columns)) == [texts, values["n"], [0.1, None, 1 / 3], values["order"]]
    assert (list(shapely.from_wkb(wkb)), set(srids)) == (houses(0, 1, 2), {32631})


def test_a_write_replaces_only_its_own_unedited_rows(db, caplog):
    write(db("t"), [1, 2, 3])
    write(db("t"), [1], scene="b")
    db.sql("INSERT INTO t (score, mansard_scene) VALUES (0.9, 'a'); ALTER TABLE t ADD note text")
    db.sql("UPDATE t SET geom = ST_Translate(geom, 1, 0) WHERE score = 0.2; UPDATE t SET note = 'seen' WHERE fid = 1")
    before = db.sql("SELECT * FROM t ORDER BY fid")
    write(db("t"), [1, 2, 3])
    assert db.sql("SELECT * FROM t ORDER BY fid") == before
    assert "1 of its rows" in caplog.text
    write(db("t"), [1, 4])
    assert rows(db) == [("a", 1), ("a", 2), ("a", 4), ("a", 9), ("b", 1)]
    write(db("t"), [])
    assert rows(db) == [("a", 2), ("a", 9), ("b", 1)]


def test_a_failed_write_changes_nothing(db):
    with pytest.raises(KeyboardInterrupt), VectorWriter(db("t"), UTM) as writer:
        writer.write(houses(1))
        raise KeyboardInterrupt
    assert db.sql("SELECT to_regclass('t')") == [(None,)]
    write(db("t"), [1, 2])
    db.sql("ALTER TABLE t ADD CONSTRAINT modest CHECK (score < 0.5)")
    with pytest.raises(DataError, match="modest"):
        write(db("t"), [3, 7])
    assert rows(db) == [("a", 1), ("a", 2)]


def test_a_table_may_have_the_name_of_our_temporary_one(db):
    write(db("mansard_new"), [1])
    assert list(db.shapes("mansard_new")) == houses(1)


def test_writers_at_once(db):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda scene: write(db("t"), [1, 2], scene), "aabb"))
    assert rows(db) == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]


@pytest.mark.parametrize("column", ["geometry(MultiPolygonZ, 3857)", "geography(Polygon)", "geometry"])
def test_a_users_table_is_filled_once_it_has_the_columns(db, column):
    srid = 4326 if "geography" in column else 3857
    own = shapely.box(3, 36, 3.001, 36.001)
    own = shapely.force_3d(shapely.MultiPolygon([own])) if "Z" in column else own
    db.sql(f"CREATE TABLE t (id serial PRIMARY KEY, shape {column}, score real)")
    db.sql("INSERT INTO t (shape, score) VALUES (%s, 0.9)", f"SRID={srid};{own.wkt}")
    with pytest.raises(DataError, match="lacks columns") as caught:
        VectorWriter(db("t"), UTM, FIELDS)
    db.sql(str(caught.value).rpartition(": ")[2])
    for numbers in [1, 2], [1, 3]:
        write(db("t"), numbers)
    assert rows(db) == [("a", 1), ("a", 3), (None, 9)]
    found = read_vectors(db("t"), UTM, where="class = 'house'").polygons
    assert shapely.equals_exact(found, houses(1, 3), 1e-6).all()


@pytest.mark.parametrize(
    ("crs", "srid"),
    [
        ("+proj=utm +zone=31 +datum=WGS84 +units=m", 32631),
        ("+proj=utm +zone=31 +datum=WGS84 +units=ft", 4326),
        ("+proj=tmerc +lon_0=7.7 +datum=WGS84", 990002),
        (None, 0),
    ],
)
def test_a_crs_without_a_code(db, crs, srid):
    listed = CRS.from_user_input("+proj=tmerc +lon_0=7.7 +datum=WGS84").to_wkt()
    db.admin.execute("INSERT INTO spatial_ref_sys (srid, srtext) VALUES (990002, %s) ON CONFLICT DO NOTHING", [listed])
    write(db("t"), [1], crs=crs)
    assert db.sql("SELECT ST_SRID(geom) FROM t") == [(srid,)]
    assert shapely.equals_exact(read_vectors(db("t"), crs).polygons, houses(1), 1e-6).all()
    with pytest.raises(DataError, match="Name another table"):
        write(db("t"), [1], scene="b", crs=None if crs else UTM)


def test_what_would_fail_is_found_at_the_start(db):
    write(db("t"), [1])
    db.sql(f"REVOKE DELETE ON t FROM {db.name}")
    for address, message in (db("t"), "permission denied"), (db("no.t"), '"no" does not exist'), (db(None), "no table"):
        with pytest.raises(DataError, match=message):
            VectorWriter(address, UTM, FIELDS)
