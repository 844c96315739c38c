import json
import shutil

import numpy as np
import pytest
import shapely
from rasterio import warp

from imagery import DataError, read_features, read_vectors

UTM = "EPSG:32633"
HOUSES = [shapely.box(500000 + 100 * i, 4000000, 500010 + 100 * i, 4000020) for i in range(3)]


def in_degrees(shapes):
    return [shapely.geometry.shape(warp.transform_geom(UTM, "EPSG:4326", shape)) for shape in shapes]


def assert_same(polygons, expected, tolerance=1e-3):
    assert len(polygons) == len(expected)
    assert (shapely.hausdorff_distance(sorted(polygons, key=lambda p: p.bounds), expected) < tolerance).all()


def write_geojson(path, geometries, prefix="", **members):
    features = [{"type": "Feature", "properties": {}, "geometry": geometry} for geometry in geometries]
    path.write_text(prefix + json.dumps({"type": "FeatureCollection", **members, "features": features}), "utf-8")
    return path


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson", "a.fgb", "a.shp", "a.kml", "a.gml", "Köln [1] #/a b.GPKG"])
def test_formats_in_another_crs(write_vectors, name):
    driver = "KML" if name == "a.kml" else None
    vectors = read_vectors(write_vectors(name, in_degrees(HOUSES), "EPSG:4326", driver=driver), UTM)
    assert_same(vectors.polygons, HOUSES)
    assert vectors.extent == pytest.approx((500000, 4000000, 500210, 4000020), abs=1e-3)


def test_several_layers_need_a_choice(write_vectors):
    write_vectors("a.gpkg", [shapely.box(0, 0, 1e6, 1e7)], layer="study area")
    path = write_vectors("a.gpkg", HOUSES, layer="buildings")
    for wrong in (None, "houses"):
        with pytest.raises(DataError, match="`layer` to one of: study area, buildings"):
            read_vectors(path, layer=wrong)
    assert_same(read_vectors(path, layer="buildings").polygons, HOUSES)


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.geojson"])
@pytest.mark.parametrize("read_whole", [0, 100])
def test_filters_and_fields(write_vectors, monkeypatch, name, read_whole):
    monkeypatch.setattr("imagery.vectors.FEATURES_READ_WHOLE", read_whole)
    path = write_vectors(name, HOUSES, KIND=["église", "shed", "église"], floors=[1, 2, 3])
    vectors = read_vectors(path, where="KIND = 'église'", field="floors")
    assert vectors.values.tolist() == [1, 3]
    near = read_vectors(path, "EPSG:4326", field="kind", bounds=in_degrees(HOUSES)[1].bounds)
    assert near.values.tolist() == ["shed"]
    assert near.extent == pytest.approx(shapely.total_bounds(in_degrees(HOUSES)), abs=1e-6)
    assert len(read_vectors(path, where="floors > 9", field="KIND")) == 0
    for mistake in ({"where": "colour = 1"}, {"where": "floors >"}, {"field": "colour"}):
        with pytest.raises(DataError, match="fields are: KIND, floors"):
            read_vectors(path, **mistake)


def test_awkward_geometries_are_repaired_or_skipped_and_counted(write_vectors, caplog):
    shapes = shapely.from_wkt(
        [
            "POLYGON ((0 0, 2 2, 2 0, 0 2, 0 0))",
            None,
            "MULTIPOLYGON (((0 0, 1 0, 1 3, 0 3, 0 0)), ((1 0, 2 0, 2 3, 1 3, 1 0)))",
            "POLYGON ((0 0, 3 0, 3 3, 0 3, 0 0), (1 1, 2 1, 2 2, 1 2, 1 1))",
            "POLYGON Z ((0 0 5, 2 0 5, 2 2 5, 0 2 5, 0 0 5))",
            "POLYGON ((0 0, 1 1, 2 2, 0 0))",
            "POINT (1 1)",
            "GEOMETRYCOLLECTION (POINT (0 0), MULTIPOLYGON (((0 0, 5 0, 5 1, 0 1, 0 0))))",
            "POLYGON EMPTY",
        ]
    )
    path = write_vectors("a.gpkg", shapes, number=list(range(9)))
    vectors = read_vectors(path, field="number")
    assert shapely.area(vectors.polygons).tolist() == [1, 1, 3, 3, 8, 4, 5]
    assert vectors.values.tolist() == vectors.features.tolist() == [0, 0, 2, 2, 3, 4, 7]
    assert (shapely.is_valid(vectors.polygons) & ~shapely.has_z(vectors.polygons)).all()
    assert (vectors.repaired, vectors.skipped) == (1, 4)
    assert "repaired 1 invalid features, and skipped 4" in caplog.text
    assert not shapely.from_wkb(read_features(path).wkb[0]).is_valid


def test_curves_become_polygons(tmp_path):
    (tmp_path / "a.csv").write_text('id,WKT\n1,"CURVEPOLYGON (CIRCULARSTRING (0 0, 20 0, 0 0))"\n')
    assert read_vectors(tmp_path / "a.csv").polygons[0].area == pytest.approx(np.pi * 100, rel=0.01)


def test_a_layer_of_lines_is_refused(write_vectors):
    with pytest.raises(DataError, match=r"a\.gpkg holds no polygons, only LineString"):
        read_vectors(write_vectors("a.gpkg", [house.boundary for house in HOUSES]))


def test_geojson_as_people_save_it(tmp_path):
    metres, degrees = ([shape.__geo_interface__ for shape in shapes] for shapes in (HOUSES, in_degrees(HOUSES)))
    unclosed = [{"type": "Polygon", "coordinates": [shape["coordinates"][0][:-1]]} for shape in degrees]
    legacy = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    for path in (
        write_geojson(tmp_path / "bom.geojson", degrees, "\ufeff"),
        write_geojson(tmp_path / "unclosed.json", unclosed),
        write_geojson(tmp_path / "legacy.geojson", metres, crs=legacy),
        write_geojson(tmp_path / "bare metres.geojson", metres),
    ):
        assert_same(read_vectors(path, UTM).polygons, HOUSES)
    empty = read_vectors(write_geojson(tmp_path / "empty.geojson", []), UTM, field="kind", bounds=(0, 0, 1, 1))
    assert (len(empty), empty.extent) == (0, None)


def test_a_missing_prj_is_assumed_only_where_it_can_fit(write_vectors, caplog):
    metres, degrees = write_vectors("m.shp", HOUSES), write_vectors("d.shp", in_degrees(HOUSES), "EPSG:4326")
    for path in (metres, degrees):
        path.with_suffix(".prj").unlink()
    assert_same(read_vectors(metres, UTM).polygons, HOUSES)
    assert "taken to be in EPSG:32633" in caplog.text
    for path, crs in ((degrees, UTM), (metres, "EPSG:4326")):
        with pytest.raises(DataError, match=r"\.prj"):
            read_vectors(path, crs)


def test_features_that_the_crs_cannot_express_are_skipped(write_vectors):
    path = write_vectors("a.gpkg", [*in_degrees(HOUSES), shapely.box(104, 0, 105, 1)], "EPSG:4326")
    vectors = read_vectors(path, UTM)
    assert_same(vectors.polygons, HOUSES)
    assert vectors.skipped == 1


def test_a_path_that_would_be_misread_is_refused(write_vectors, tmp_path):
    with pytest.raises(DataError, match="rename"):
        read_vectors(write_vectors("a.gpkg", HOUSES).rename(tmp_path / "new!.gpkg"))


def test_a_zipped_folder_with_a_shapefile(write_vectors, tmp_path):
    write_vectors("download/data/houses.shp", HOUSES)
    (tmp_path / "download" / "data" / "._houses.shp").write_text("a Mac's resource fork")
    (tmp_path / "download" / "metadata.json").write_text('{"licence": "CC0"}')
    assert_same(read_vectors(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "download")).polygons, HOUSES)


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp", "a.fgb"])
def test_a_truncated_or_missing_file_is_named(write_vectors, name):
    path = write_vectors(name, HOUSES * 50)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DataError, match=name):
        read_vectors(path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        read_vectors(path)


@pytest.mark.parametrize("suffix", ["geojson", "geojsonl"])
@pytest.mark.parametrize(("wrong", "shown"), [({"type": "Featur"}, '"Featur"'), ({}, "null")])
def test_a_feature_of_a_misspelt_type_is_not_dropped_in_silence(tmp_path, suffix, wrong, shown):
    feature = {"properties": {"geometry": "box"}, "geometry": shapely.box(0, 0, 1, 1).__geo_interface__}

    def save(*kinds):
        features = [feature | kind for kind in kinds]
        texts = features if suffix == "geojsonl" else [{"type": "FeatureCollection", "features": features}]
        (path := tmp_path / f"a.{suffix}").write_text("\n".join(map(json.dumps, texts)))
        return path

    right = {"type": "Feature"}
    assert len(read_vectors(save(right, right))) == 2
    with pytest.raises(DataError, match=f'feature 2 has the "type" {shown} .* 1 more'):
        read_vectors(save(right, wrong, right, wrong))
