import shutil

import numpy as np
import pytest
import rasterio.shutil
from affine import Affine

from imagery import DataError, find_rasters, open_raster

PIXELS = np.ones((4, 4), "uint8")


def stems(sources):
    return [source.stem for source in find_rasters(sources)]


def test_a_folder_gives_its_rasters_and_nothing_else(write_raster, tmp_path):
    for name in ("b.TIF", "a.tif", "a.jpg", "2024/c.png", ".ipynb_checkpoints/d.tif"):
        write_raster(name, PIXELS)
    for name in ("._a.tif", "a.tif.ovr", "a.tif.aux.xml", "a.tfw", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("stray")
    assert [source.path for source in find_rasters(tmp_path)] == [
        str(tmp_path / name) for name in ("a.tif", "b.TIF", "2024/c.png")
    ]


def test_patterns_and_lists(write_raster, tmp_path):
    paths = [write_raster(f"été [2023]/{name}.tif", PIXELS) for name in ("a1", "a2", "b[1]")]
    assert stems(tmp_path / "été [2023]" / "a*") == ["a1", "a2"]
    assert stems(f"{tmp_path}/**/a[2-9].tif") == ["a2"]
    assert stems([paths[2], paths[0].parent]) == ["b[1]", "a1", "a2"]


def test_nothing_found_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"\*\.tif"):
        find_rasters(tmp_path / "*.tif")
    with pytest.raises(DataError, match="holds no raster"):
        find_rasters(tmp_path)
    with pytest.raises(DataError, match="not by None"):
        find_rasters([None])


def test_a_vrt_stands_for_its_parts(write_raster, tmp_path):
    part = write_raster("part.tif", PIXELS)
    rasterio.shutil.copy(part, tmp_path / "all.vrt", driver="VRT")
    (source,) = find_rasters(tmp_path)
    assert source.files == [tmp_path / "all.vrt", part]
    np.testing.assert_array_equal(open_raster(source).read()[0], PIXELS)


def test_a_broken_file_does_not_stop_the_search(write_raster, tmp_path):
    write_raster("good.tif", PIXELS)
    write_raster("scene/B03.tif", PIXELS)
    broken = ("mosaic.vrt", "scene/B02.tif", "download.zip")
    for name in broken:
        (tmp_path / name).write_text("cut short")
    good, *others = find_rasters(tmp_path)
    assert open_raster(good).width == 4
    for source, name in zip(others, broken, strict=True):
        with pytest.raises(DataError, match=name):
            open_raster(source)


def test_a_zip_of_tiles(write_raster, tmp_path):
    for name in "ab":
        write_raster(f"tiles/{name}.tif", PIXELS)
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, "tiles")
    assert stems(archive) == ["a", "b"]
    np.testing.assert_array_equal(open_raster(find_rasters(archive)[1]).read()[0], PIXELS)
    with pytest.raises(DataError, match="2 scenes"):
        open_raster(archive)


@pytest.mark.parametrize(
    "names",
    [
        ["B02", "B08", "B8A", "B11"],
        ["s_b1", "s_b2", "s_b10"],
        ["band_1", "band_2", "band_10"],
        ["blue", "green", "red", "rededge", "nir"],
        ["T33TVM_20220301_B04_10m", "T33TVM_20220301_B05_20m"],
        ["2023_L2A_B03_(Raw)", "2023_L2A_B04_(Raw)"],
    ],
)
def test_band_files_are_one_scene_in_spectral_order(write_raster, tmp_path, names):
    paths = [write_raster(f"scene.v2/{name}.tif", PIXELS * i) for i, name in enumerate(names)]
    assert stems(tmp_path) == ["scene.v2"]
    for source in (tmp_path / "scene.v2", tmp_path / "scene.v2" / "*.tif", sorted(paths)):
        (found,) = find_rasters(source)
        assert found.files == paths
        assert open_raster(found).read()[:, 0, 0].tolist() == list(range(len(names)))


def test_several_scenes_of_band_files_in_one_folder(write_raster, tmp_path):
    for name in ("may_B2", "may_B3", "may_TCI", "june_B2", "june_B3", "other"):
        write_raster(f"{name}.tif", PIXELS)
    assert sorted(stems(tmp_path)) == ["june", "may", "other"]


def test_tiles_are_not_mistaken_for_bands(write_raster, tmp_path):
    for i in (1, 2):
        write_raster(f"sheets/B{i}.tif", PIXELS, transform=Affine(1, 0, 500000 + 4 * i, 0, -1, 4000000))
        write_raster(f"dates/202{i}.tif", PIXELS)
        write_raster(f"colour/B{i}.tif", np.stack([PIXELS] * 3))
        write_raster(f"plain/B{i}.png", PIXELS, crs=None, transform=None)
    assert len(find_rasters(tmp_path)) == 8


def test_a_mapping_names_the_files_of_one_scene(write_raster):
    colour = write_raster("ortho.tif", np.stack([PIXELS] * 3))
    height = write_raster("dsm.tif", PIXELS * np.float32(2.5))
    raster = open_raster({"colour": colour, "height": height})
    assert (raster.band_names, raster.source.stem) == (("red", "green", "blue", "height"), "ortho")
    assert raster.read()[:, 0, 0].tolist() == [1, 1, 1, 2.5]
    with pytest.raises(DataError, match="differ in CRS"):
        open_raster({"colour": colour, "height": write_raster("far.tif", PIXELS, crs="EPSG:32634")})
