import json

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio.crs import CRS

from imagery import VectorWriter, read_vectors

UTM = "EPSG:32633"
YARD = shapely.box(500000, 4000000, 500020, 4000020) - shapely.box(500005, 4000005, 500010, 4000010)
HOUSES = [shapely.affinity.translate(YARD, 30 * i) for i in range(7)]
formats = pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp", ".fgb"])


@formats
def test_batches_come_back_whole_and_once(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("imagery.vector_writer.POLYGONS_HELD", 2)
    path = tmp_path / "new folder" / f"Zürich [1].v2{suffix}"
    for _ in range(2):
        with VectorWriter(path, UTM, {"number": int, "class": str}) as writer:
            for start in range(0, 9, 3):
                writer.write(HOUSES[start : start + 3], {"number": np.arange(7)[start : start + 3], "class": "森'林"})
            assert not path.exists() or len(read_vectors(path)) == 7
    vectors = read_vectors(path, UTM, field="number")
    assert sorted(vectors.values) == list(range(7))
    assert (shapely.hausdorff_distance(vectors.polygons, np.array(HOUSES)[vectors.values]) < 1e-7).all()
    assert set(read_vectors(path, field="class").values) == {"森'林"}
    assert all(file.name.startswith("Zürich [1].v2.") for file in path.parent.iterdir())


@formats
@pytest.mark.parametrize("crs", [UTM, None])
def test_nothing_found_is_a_valid_empty_layer(tmp_path, suffix, crs):
    VectorWriter(tmp_path / f"a{suffix}", crs, {"score": float}).close()
    assert len(read_vectors(tmp_path / f"a{suffix}")) == 0


@formats
def test_a_failure_leaves_the_earlier_file(tmp_path, monkeypatch, suffix):
    with VectorWriter(tmp_path / f"a{suffix}", UTM) as writer:
        writer.write(HOUSES)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr("imagery.vector_writer.POLYGONS_HELD", 1)
    with pytest.raises(KeyboardInterrupt), VectorWriter(tmp_path / f"a{suffix}", UTM) as writer:
        writer.write(HOUSES[:2])
        raise KeyboardInterrupt
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_killed_run_adds_nothing_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("imagery.vector_writer.POLYGONS_HELD", 1)
    VectorWriter(tmp_path / "a.gpkg", UTM).write(HOUSES)
    assert not (tmp_path / "a.gpkg").exists()
    with VectorWriter(tmp_path / "a.gpkg", UTM) as writer:
        writer.write(HOUSES[:1])
    assert (len(read_vectors(tmp_path / "a.gpkg")), len(list(tmp_path.iterdir()))) == (1, 1)


def test_geojson_is_in_longitude_and_latitude(tmp_path):
    with VectorWriter(tmp_path / "a.geojson", UTM) as writer:
        writer.write(HOUSES[:1])
    document = json.loads((tmp_path / "a.geojson").read_text())
    polygon = shapely.geometry.shape(document["features"][0]["geometry"])
    assert "crs" not in document
    assert polygon.exterior.is_ccw
    assert polygon.bounds[:2] == pytest.approx((15, 36.144718), abs=1e-6)


def test_geojson_of_a_site_grid_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match=r"longitude and latitude.*\.gpkg"):
        VectorWriter(tmp_path / "a.geojson", 'LOCAL_CS["site",UNIT["metre",1]]')


@pytest.mark.parametrize("name", ["a.gpkg", "a.fgb"])
@pytest.mark.parametrize(
    "text",
    ["+proj=laea +lat_0=47.3 +lon_0=11.1 +ellps=GRS80", "+proj=utm +zone=33 +datum=WGS84 +units=ft", "EPSG:2263"],
)
def test_any_crs_is_kept(tmp_path, name, text):
    crs = CRS.from_user_input(text)
    with VectorWriter(tmp_path / name, crs) as writer:
        writer.write(HOUSES)
    assert CRS.from_user_input(pyogrio.read_info(tmp_path / name)["crs"]) == crs


def test_a_shapefile_loses_its_old_sidecars(tmp_path):
    VectorWriter(tmp_path / "a.shp", UTM).close()
    (tmp_path / "a.qix").write_text("an index of the old file")
    VectorWriter(tmp_path / "a.shp", None).close()
    assert {file.suffix for file in tmp_path.iterdir()} == {".shp", ".shx", ".dbf", ".cpg"}


@pytest.mark.parametrize("stem", ["gpkg_out", "2023", "a'b\"c); --", "new!", "(1)", "sqlite_x"])
def test_any_file_name_makes_a_layer(tmp_path, stem):
    with VectorWriter(tmp_path / f"{stem}.gpkg", UTM) as writer:
        writer.write(HOUSES)
    assert len(read_vectors((tmp_path / f"{stem}.gpkg").rename(tmp_path / "plain.gpkg"))) == 7


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.dxf.*\.gpkg"):
        VectorWriter(tmp_path / "a.dxf", UTM)
