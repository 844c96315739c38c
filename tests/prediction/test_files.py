"""What is written for one scene."""

import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine
from PIL import Image
from rasterio import warp
from scipy import ndimage

from callbacks import FrameFieldPolygonizerCallback
from engine.polygonize import polygonize_file
from engine.prediction import Products, predict_files
from imagery import VectorWriter, open_raster


def test_the_map_is_a_cog_of_the_users_labels_on_the_inputs_grid(tmp_path, model, scene, noise, brightest):
    image = noise(200, 333)
    image[:, :20] = 0
    source = scene("a.tif", image, nodata=0)
    report = predict_files(model(), source, tmp_path / "out", Products(maps=True))
    assert [path.name for path in report.written] == ["a.tif", "a.preview.png", "a.maps.tif"]
    expected = np.where(image[0], brightest(image), 255)
    with rasterio.open(source) as given, rasterio.open(tmp_path / "out/a.tif") as made:
        assert (made.transform, made.crs, made.nodata) == (given.transform, given.crs, 255)
        assert made.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and made.tags()["CLASS_30"] == "forest"
        np.testing.assert_array_equal(made.read(1), expected)
        colours = np.array([made.colormap(1)[value] for value in range(256)])
    preview = np.array(Image.open(tmp_path / "out/a.preview.png").convert("RGBA"))
    np.testing.assert_array_equal(preview, colours[expected])
    assert len({tuple(colours[value]) for value in (10, 30, 50)}) == 3
    maps = open_raster(tmp_path / "out/a.maps.tif")
    assert maps.band_names == ("roof", "forest", "water")
    np.testing.assert_allclose(maps.read(), model().maps(source), atol=0.5 / 254 + 1e-6)


@pytest.mark.parametrize(
    ("values", "nodata"), [((0, 1, 255), 65535), ((111, 311, 512), 65535), ((-1, 0, 70000), 2**31 - 1)]
)
def test_any_label_values_survive(tmp_path, model, scene, noise, brightest, values, nodata):
    classes, image = dict(zip(values, "abc", strict=True)), noise(20, 30)
    predict_files(model(classes=classes), scene("a.tif", image), tmp_path / "out")
    with rasterio.open(tmp_path / "out/a.tif") as made:
        assert made.nodata == nodata
        np.testing.assert_array_equal(made.read(1), brightest(image, classes))


def test_jpeg_and_nan_inputs_give_lossless_maps_with_their_own_nodata(tmp_path, model, scene, noise, brightest, band):
    jpeg = scene("jpeg.tif", noise(64, 64), compress="jpeg", photometric="ycbcr")
    predict_files(model(), jpeg, tmp_path / "out")
    np.testing.assert_array_equal(band(tmp_path / "out/jpeg.tif"), brightest(open_raster(jpeg).read()))

    floats = noise(64, 64).astype(np.float32)
    floats[1, 5:9] = np.nan
    predictor = model(preprocessing=replace(model().preprocessing, dtype="float32"))
    predict_files(predictor, scene("nan.tif", floats, nodata=np.nan), tmp_path / "out")
    np.testing.assert_array_equal(band(tmp_path / "out/nan.tif"), np.where(np.isnan(floats[1]), 255, brightest(floats)))


def test_bands_are_counted_typed_and_ordered(tmp_path, model, scene, noise, brightest, band):
    image = noise(30, 30)
    inputs = [
        scene("two.tif", image[:2]),
        scene("deep.tif", image.astype(np.uint16) * 256),
        scene("bgr.tif", image[::-1], colours=["blue", "green", "red"], photometric="minisblack"),
    ]
    report = predict_files(model(), inputs, tmp_path / "out")
    assert "has 2 bands" in report.failed[str(inputs[0])] and "uint16" in report.failed[str(inputs[1])]
    np.testing.assert_array_equal(band(tmp_path / "out/bgr.tif"), brightest(image))
    assert sorted(path.name for path in (tmp_path / "out").glob("*.tif")) == ["bgr.tif"]


@pytest.mark.parametrize("metres", [1.0, 0.17])
def test_another_pixel_size_is_resampled_and_said_so(tmp_path, model, scene, noise, caplog, metres):
    image = ndimage.zoom(noise(6, 7), (1, 20 / metres, 20 / metres), order=1)
    image[:, :, :11] = 0
    source = scene("a.tif", image, transform=Affine(metres, 0, 500000, 0, -metres, 4000000), nodata=0)
    whole = model("roofs", window=512)
    with caplog.at_level(logging.INFO):
        predict_files(whole, source, tmp_path / "whole", Products(maps=True, polygons=False))
    assert (
        whole.seen == [(240, 280)] and f"resampled from pixels of {metres:g} × {metres:g} m to the 0.5" in caplog.text
    )

    predict_files(model("roofs", window=64), source, tmp_path / "cut", Products(maps=True, polygons=False))
    maps, cut = (open_raster(tmp_path / folder / "a.maps.tif") for folder in ("whole", "cut"))
    assert maps.grid == open_raster(source).grid
    np.testing.assert_allclose(cut.read(), maps.read(), atol=1 / 254 + 1e-6)
    assert np.isnan(maps.read()[0, :, :11]).all() and not np.isnan(maps.read()[0, :, 11:]).any()
    np.testing.assert_allclose(maps.read()[0, :, 16:], image[0, :, 16:] / 260, atol=0.015)

    kept = model("roofs", window=1024, resample=False)
    predict_files(kept, source, tmp_path / "kept", Products(polygons=False))
    assert kept.seen == [image.shape[1:]]


@pytest.mark.parametrize("kind", ["roofs", "field"])
@pytest.mark.parametrize("window", [64, 512])
def test_buildings_across_windows_are_whole_and_in_place(tmp_path, model, scene, houses, layer, kind, window):
    boxes = [(10, 20, 20, 40), (50, 50, 110, 110), (130, 8, 150, 290)]
    source = scene("a.tif", houses(160, 300, boxes))
    predict_files(model(kind, window=window), source, tmp_path / "out", Products(maps=True))
    polygons, columns = layer(tmp_path / "out/a.gpkg")
    expected = [
        (500000 + left / 2, 4000000 - low / 2, 500000 + right / 2, 4000000 - top / 2) for top, left, low, right in boxes
    ]
    np.testing.assert_allclose(shapely.bounds(polygons), expected, atol=0.05, rtol=0)
    assert set(columns["class"]) == {"house"} and np.allclose(columns["score"], 240 / 260, atol=0.01)

    polygonize_file(tmp_path / "out/a.maps.tif", tmp_path / "again.gpkg")
    assert shapely.equals_exact(polygons, layer(tmp_path / "again.gpkg")[0], 1e-6).all()


@pytest.mark.parametrize(
    ("crs", "across", "down"),
    [("EPSG:32633", 0.5, 0.5), ("EPSG:4326", 0.5 / 55800, 0.5 / 55800), ("EPSG:3857", 1, 1),
     ("+proj=utm +zone=33 +datum=WGS84 +units=ft", 1, 1)],
)  # fmt: skip
def test_the_same_house_at_latitude_60_in_any_crs(tmp_path, model, scene, layer, crs, across, down):
    (east,), (north,) = warp.transform("EPSG:4326", "EPSG:32633", [15], [60])
    house = shapely.affinity.rotate(shapely.box(east + 12, north - 26, east + 32, north - 14), 30)
    (x,), (y,) = warp.transform("EPSG:4326", crs, [15], [60])
    place = Affine(across, 0, x, 0, -down, y)
    outline = warp.transform_geom("EPSG:32633", crs, house)
    fine = rasterio.features.rasterize([outline], (640, 640), transform=Affine(across / 4, 0, x, 0, -down / 4, y))
    image = (20 + 220 * fine.reshape(160, 4, 160, 4).mean(axis=(1, 3))).astype(np.uint8)
    predict_files(model("roofs"), scene("a.tif", np.stack([image] * 3), crs=crs, transform=place), tmp_path / "out")
    [polygon], _ = layer(tmp_path / "out/a.gpkg")
    assert rasterio.CRS.from_user_input(
        pyogrio.read_info(tmp_path / "out/a.gpkg")["crs"]
    ) == rasterio.CRS.from_user_input(crs)
    found = shapely.geometry.shape(warp.transform_geom(crs, "EPSG:32633", polygon))
    assert len(found.exterior.coords) == 5 and found.hausdorff_distance(house) < 0.4


def test_geojson_is_in_degrees_and_nothing_found_is_an_empty_layer(tmp_path, model, scene, houses, layer):
    inputs = [scene("a.tif", houses(40, 60, [(10, 20, 20, 40)])), scene("b.tif", houses(40, 60, []), row=500)]
    handler = FrameFieldPolygonizerCallback(file_format="geojson")
    predict_files(model("roofs"), inputs, tmp_path / "out", handlers=[handler])
    np.testing.assert_allclose(layer(tmp_path / "out/a.geojson")[0][0].centroid.coords[0], (15, 36.1447), atol=1e-3)
    assert pyogrio.read_info(tmp_path / "out/b.geojson")["features"] == 0


def test_the_threshold_holds_for_polygons_too(tmp_path, model, scene, houses, layer):
    source = scene("a.tif", houses(40, 60, [(10, 20, 20, 40)]))
    predict_files(model("roofs", threshold=0.95), source, tmp_path / "out")
    assert len(layer(tmp_path / "out/a.gpkg")[0]) == 0


def test_land_cover_polygons_are_the_maps_own_pixels(tmp_path, model, scene, noise, band, layer):
    source = scene("a.tif", ndimage.zoom(noise(8, 8) // 16 + 200, (1, 20, 20), order=1))  # Many near ties.
    predict_files(model(), source, tmp_path / "out", Products(polygons=["water", 10]))
    polygons, columns = layer(tmp_path / "out/a.gpkg")
    values = [{"roof": 10, "water": 50}[name] for name in columns["class"]]
    drawn = rasterio.features.rasterize(
        zip(polygons, values, strict=True), (160, 160), 30, transform=open_raster(source).transform
    )
    np.testing.assert_array_equal(drawn, band(tmp_path / "out/a.tif"))
    with pytest.raises(ValueError, match=r"roof, forest, water, not 'watr'\. Did you mean 'water'"):
        predict_files(model(), source, tmp_path / "out", Products(polygons=["watr"]))


def test_an_area_of_interest_in_another_crs(tmp_path, model, scene, noise, brightest, band):
    image, area = noise(100, 600), tmp_path / "area.geojson"
    with VectorWriter(area, "EPSG:32633") as writer:
        writer.write([shapely.box(500005, 3999970, 500025, 3999990)])
    predictor, far = model(), scene("far.tif", image, row=5000)
    predict_files(predictor, [scene("a.tif", image), far], tmp_path / "out", Products(area=area))
    expected = np.full((100, 600), 255)
    expected[20:60, 10:50] = brightest(image)[20:60, 10:50]
    np.testing.assert_array_equal(band(tmp_path / "out/a.tif"), expected)
    assert len(predictor.seen) == 1 and not (tmp_path / "out/far.tif").exists()
    with pytest.raises(ValueError, match="touches none of the inputs"):
        predict_files(predictor, far, tmp_path / "out", Products(area=area))


@pytest.mark.parametrize("shape", [(8000, 400), (400, 24_000)])
def test_a_larger_scene_needs_no_more_memory(tmp_path, model, scene, houses, shape):
    def peak(name, height, width):
        source = scene(name, houses(height, width, [(10, 10, 30, 30)]), tiled=True, compress="zstd")
        tracemalloc.start()
        predict_files(model("roofs", window=512), source, tmp_path / "out")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak("small.tif", *(max(side // 10, 400) for side in shape)) * 2 > peak("large.tif", *shape)


def test_awkward_rasters_give_a_map_or_a_cause(tmp_path, model, real_data, brightest, band):
    predictor = model(window=2048, resample=False)
    report = predict_files(predictor, [real_data / "awkward", real_data / "banepa/raw-tiles"], tmp_path)
    causes = {name.rpartition("/")[2]: reason for name, reason in report.failed.items()}
    assert "uint16" in causes.pop("RGBA.uint16.tif") and "uint16" in causes.pop("all-nodata.tif")
    assert all("bands" in reason for reason in causes.values())
    for source in [
        real_data / "awkward/alpha.tif",
        real_data / "awkward/goes.tif",
        *real_data.glob("banepa/raw*/*.tif"),
    ]:
        image = open_raster(source).read()
        np.testing.assert_array_equal(band(tmp_path / source.name), np.where(np.isnan(image[0]), 255, brightest(image)))


def test_a_class_may_be_called_interior(tmp_path, model, scene, houses, layer):
    predictor = model(classes={0: "interior", 1: "background", 2: "boundary"})
    image = houses(40, 40, [(5, 5, 25, 25)])
    image[1] = 100
    predict_files(predictor, scene("a.tif", image), tmp_path / "out", Products(polygons=True))
    polygons, columns = layer(tmp_path / "out/a.gpkg")
    assert dict(zip(columns["class"], shapely.area(polygons), strict=True)) == {"interior": 100, "background": 300}
