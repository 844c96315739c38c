import math

import numpy as np
import pytest
import shapely
from rasterio.crs import CRS

from imagery import DataError, SceneDataset, read_features, read_vectors
from imagery.postgis import table_address

SQUARE = "POLYGON((0 0, 2 0, 2 2, 0 2, 0 0))"


def test_fields_where_and_odd_names(db):
    db.sql(
        """CREATE SCHEMA "My maps"; CREATE TYPE roof AS ENUM ('flat', 'mansard');
        CREATE TABLE "My maps"."a%s""; b" ("N°" int PRIMARY KEY, "Use %" text, code numeric, floors int2, roof roof,
                                           "the shape" geometry(Polygon, 32631));
        INSERT INTO "My maps"."a%s""; b" SELECT *, ST_MakeEnvelope(n, 0, n + 1, 1, 32631) FROM (VALUES
            (9, 'café', 10, 2, 'flat'::roof), (4, 'cabin', 30.5, NULL, 'mansard'), (7, NULL, 10, 1, NULL)) AS v (n)"""
    )
    table = 'My maps.a%s"; b'
    features = read_features(db(table), fields=["use %", "code", "floors", "roof"], optional_fields=["score"])
    assert (features.fids.tolist(), features.crs) == ([4, 7, 9], CRS.from_epsg(32631))
    np.testing.assert_equal(
        {name: column.tolist() for name, column in features.columns.items()},
        {
            "use %": ["cabin", None, "café"],
            "code": [30.5, 10, 10],
            "floors": [np.nan, 1, 2],
            "roof": ["mansard", None, "flat"],
        },
    )
    for address, layer in (db(None), table), (db(None), None):
        found = read_vectors(address, None, layer, """"Use %" LIKE '%fé' -- cafés""", "code")
        assert (found.values.tolist(), found.polygons[0].bounds, found.extent) == ([10], (9, 0, 10, 1), (4, 0, 10, 1))


def test_curves_heights_and_broken_shapes(db):
    db.sql("CREATE TABLE t (id serial PRIMARY KEY, g geometry)")
    for text in (
        "CURVEPOLYGON(CIRCULARSTRING(0 0, 20 0, 0 0))",
        "MULTIPOLYGON ZM (((0 0 1 2, 4 0 1 2, 4 4 1 2, 0 4 1 2, 0 0 1 2), (1 1 1 2, 2 1 1 2, 2 2 1 2, 1 1 1 2)))",
        "POLYHEDRALSURFACE Z (((0 0 5, 3 0 5, 3 1 5, 0 1 5, 0 0 5)))",
        "POLYGON((0 0, 2 2, 2 0, 0 2, 0 0))",
        "POINT(1 1)",
        "POLYGON EMPTY",
        None,
    ):
        db.sql("INSERT INTO t (g) VALUES (%s::geometry)", text)
    found = read_vectors(db("t"))
    assert shapely.area(found.polygons) == pytest.approx([100 * math.pi, 15.5, 3, 1, 1], rel=1e-3)
    assert (found.crs, found.repaired, found.skipped, shapely.has_z(found.polygons).any()) == (None, 1, 3, False)


@pytest.mark.parametrize("source", ["utm", "lonlat", "computed", "custom"])
def test_every_kind_of_column_gives_the_same_ground(db, source):
    boxes = [shapely.box(x, 4e6, x + 10, 4e6 + 10) for x in (500_000, 500_100, 520_000)]
    db.load("utm", boxes, 32631)
    proj = "+proj=laea +lat_0=36 +lon_0=3 +datum=WGS84 +units=m"
    db.admin.execute("INSERT INTO spatial_ref_sys (srid, proj4text) VALUES (990001, %s) ON CONFLICT DO NOTHING", [proj])
    db.sql(
        """CREATE TABLE lonlat AS SELECT ST_Transform(geom, 4326)::geography(Polygon, 4326) FROM utm;
        CREATE VIEW computed AS SELECT ST_Transform(geom, 3857) FROM utm;
        CREATE MATERIALIZED VIEW custom AS SELECT ST_Transform(geom, 990001) FROM utm"""
    )
    found = read_vectors(db(source), "EPSG:32631", bounds=(499_990, 4e6, 500_005, 4e6 + 5))
    np.testing.assert_allclose(shapely.bounds(found.polygons), [boxes[0].bounds], rtol=0, atol=1e-3)
    np.testing.assert_allclose(found.extent, shapely.total_bounds(boxes), rtol=0, atol=50)


def test_a_dataset_fetches_only_the_rows_on_its_ground(db, town):
    houses = read_vectors(town.buildings)
    srid = houses.crs.to_epsg()
    far = shapely.transform(houses.polygons, lambda points: points + 50_000)
    db.load("land", [*houses.polygons, *far], srid)
    # Fetching a far row would fail.
    db.sql(f"CREATE VIEW mined AS SELECT geom, sign(1.0 / (id <= {len(houses)})::int) AS code FROM land")
    area = db.load("area", [shapely.box(*houses.extent)], srid)

    def dataset(labels, area=area, **options):
        return SceneDataset(town.train, labels, crop_size=64, area=area, **options)

    with pytest.raises(DataError, match="division by zero"):
        read_vectors(db("mined"), field="code")
    ours, from_file = (
        dataset(db("mined"), class_field="code", classes={0: "background", 1: "a"}),
        dataset(town.buildings),
    )
    assert from_file[0]["mask"].any()
    assert all((ours[n]["mask"] == from_file[n]["mask"]).all() for n in range(len(from_file)))

    before = dataset(db("land")).fingerprint()
    db.sql(f"DELETE FROM land WHERE id > {len(houses)}; UPDATE land SET geom = geom WHERE id < 3")
    assert dataset(db("land")).fingerprint() == before
    db.sql("UPDATE land SET geom = ST_Translate(geom, 0.1, 0)")
    assert dataset(db("land")).fingerprint() != before


def test_the_environment_and_the_password_file(db, monkeypatch, tmp_path):
    db.load("t", [shapely.from_wkt(SQUARE)], 32631)
    (tmp_path / "pgpass").write_text("*:*:*:*:" + db.password.replace(":", r"\:"))
    (tmp_path / "pgpass").chmod(0o600)
    settings = {"HOST": db.socket, "PORT": "5432", "USER": db.name, "PASSFILE": str(tmp_path / "pgpass")}
    for name, value in settings.items():
        monkeypatch.setenv(f"PG{name}", value)
    assert len(read_vectors(f"postgresql:///{db.name}?table=t")) == 1
    with pytest.raises(DataError, match="password authentication failed") as caught:
        read_vectors(table_address("t", dbname=db.name, password="xyzzy"))
    assert "xyzzy" not in str(caught.value)


def test_mistakes_are_named(db, tmp_path):
    db.sql(
        f"""CREATE TABLE two (name text, roof geometry, footprint geometry); CREATE TABLE plain (a int);
        INSERT INTO two VALUES ('a', 'SRID=4326;{SQUARE}', 'SRID=3857;{SQUARE}'), ('b', 'SRID=3857;{SQUARE}', NULL);
        CREATE TABLE other (g geometry); CREATE SEQUENCE counter"""
    )
    good = db("two", geometry="footprint")
    for address, options, message in [
        (db("Two"), {}, "doesn't exist. The tables with geometries are: public.other, public.two"),
        (db(None), {}, "names no table"),
        (db("plain"), {}, "has no geometry column"),
        (db("two"), {}, "2 geometry columns. Add &geometry= and one of: roof, footprint"),
        (db("two", geometry="roof"), {}, "mixes the SRIDs 3857, 4326"),
        (db("two", tabel="a"), {}, "unknown parameter `tabel`"),
        (good, {"field": "kind"}, "no field 'kind'. Its fields are: name"),
        (good, {"where": "kind = 1"}, 'not valid SQL .*column "kind" does not exist'),
        (good, {"where": "true); DELETE FROM two WHERE (true"}, "not valid SQL"),
        (good, {"where": "nextval('counter') > 0"}, "read-only transaction"),
        (table_address("t", host=tmp_path), {}, "No such file or directory"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            read_vectors(address, **options)
        assert "hunter" not in str(caught.value)
    assert len(read_vectors(good)) == 1
    assert len(read_vectors(db("other"), "EPSG:32631", bounds=(0, 0, 1, 1))) == 0
