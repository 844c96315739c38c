import shutil

import numpy as np
import pytest
from affine import Affine

from imagery import DataError, Preprocessing, find_rasters, open_raster

SIDE = 240
METRES = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "B05": 20, "B11": 20, "B8A": 20, "B01": 60}
REFLECTANCE = {"B01": 100, "B02": 200, "B03": 300, "B04": 400, "B05": 500, "B08": 800, "B8A": 850, "B11": 1100}

PRODUCT = """<?xml version="1.0" encoding="UTF-8"?>
<n1:Level-{level}_User_Product xmlns:n1="https://psd-14.sentinel2.eo.esa.int/PSD/User_Product_Level-{level}.xsd">
<n1:General_Info><Product_Info><PRODUCT_URI>{name}</PRODUCT_URI>
<Query_Options><PRODUCT_FORMAT>SAFE_COMPACT</PRODUCT_FORMAT></Query_Options>
<Product_Organisation><Granule_List><Granule granuleIdentifier="g" imageFormat="JPEG2000">
{files}
</Granule></Granule_List></Product_Organisation></Product_Info>
<Product_Image_Characteristics>{calibration}</Product_Image_Characteristics>
</n1:General_Info></n1:Level-{level}_User_Product>"""
CALIBRATION = {
    "1C": "<QUANTIFICATION_VALUE>10000</QUANTIFICATION_VALUE><Radiometric_Offset_List>{}</Radiometric_Offset_List>",
    "2A": "<QUANTIFICATION_VALUES_LIST><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>"
    "<AOT_QUANTIFICATION_VALUE>1000.0</AOT_QUANTIFICATION_VALUE></QUANTIFICATION_VALUES_LIST>"
    "<BOA_ADD_OFFSET_VALUES_LIST>{}</BOA_ADD_OFFSET_VALUES_LIST>",
}
TILE = """<?xml version="1.0" encoding="UTF-8"?>
<n1:Level-{level}_Tile_ID xmlns:n1="https://psd-14.sentinel2.eo.esa.int/PSD/S2_PDI_Level-{level}_Tile_Metadata.xsd">
<n1:Geometric_Info><Tile_Geocoding><HORIZONTAL_CS_CODE>EPSG:32633</HORIZONTAL_CS_CODE>{grids}</Tile_Geocoding>
</n1:Geometric_Info></n1:Level-{level}_Tile_ID>"""
GRID = """<Size resolution="{0}"><NROWS>{1}</NROWS><NCOLS>{1}</NCOLS></Size>
<Geoposition resolution="{0}"><ULX>500000</ULX><ULY>4000000</ULY><XDIM>{0}</XDIM><YDIM>-{0}</YDIM></Geoposition>"""


def place(metres):
    return Affine(metres, 0, 500000, 0, -metres, 4000000)


@pytest.fixture
def write_safe(write_raster, tmp_path):
    """A product 240 m wide whose top 60 m have no data. At level 2A, the left 60 m are cloud."""

    def write(level, added):
        name = f"S2C_MSIL{level}_20220301T100031_N0{400 if added else 300}_R122_T33TVM_20220301T120000.SAFE"
        granule = f"GRANULE/L{level}_T33TVM_A034931_20220301T100031"
        bands = list(METRES.items()) + ([("B02", 20), ("SCL", 20), ("SCL", 60), ("AOT", 10)] if level == "2A" else [])
        files = ""
        for band, metres in bands:
            values = np.full((SIDE // metres,) * 2, REFLECTANCE.get(band, 0) + added, "uint16")
            values[: 60 // metres] = 0
            if band == "SCL":
                values = np.full(values.shape, 4, "uint8")
                values[:, : 60 // metres] = 9
            stem = f"T33TVM_20220301T100031_{band}"
            file = f"{granule}/IMG_DATA/" + (f"R{metres}m/{stem}_{metres}m" if level == "2A" else stem)
            write_raster(f"{name}/{file}.jp2", values, transform=place(metres))
            files += f"<IMAGE_FILE>{file}</IMAGE_FILE>"
        tag = "BOA_ADD_OFFSET" if level == "2A" else "RADIO_ADD_OFFSET"
        offsets = "".join(f'<{tag} band_id="{i}">-{added}</{tag}>' for i in range(13) if added)
        product = PRODUCT.format(name=name, level=level, files=files, calibration=CALIBRATION[level].format(offsets))
        (tmp_path / name / f"MTD_MSIL{level}.xml").write_text(product)
        grids = "".join(GRID.format(metres, SIDE // metres) for metres in (10, 20, 60))
        (tmp_path / name / granule / "MTD_TL.xml").write_text(TILE.format(level=level, grids=grids))
        return tmp_path / name

    return write


def assert_is_the_product(raster, cloudy, unit=1e-4):
    expected = np.empty((raster.count, 24, 24))
    expected[:] = [[[REFLECTANCE[name] * unit]] for name in raster.band_names]
    expected[:, :6] = np.nan
    if cloudy:
        expected[:, :, :6] = np.nan
    np.testing.assert_allclose(raster.read(), expected, rtol=1e-6)


@pytest.mark.parametrize("level", ["1C", "2A"])
@pytest.mark.parametrize("added", [0, 1000])
def test_sentinel2_gives_reflectance_in_every_form(write_safe, tmp_path, level, added):
    folder = write_safe(level, added)
    archive = shutil.make_archive(folder, "zip", tmp_path, folder.name)
    for source in (folder, archive, folder / f"MTD_MSIL{level}.xml", next(folder.glob("GRANULE/*/IMG_DATA"))):
        raster = open_raster(source)
        assert raster.band_names == tuple(REFLECTANCE)
        assert raster.transform == place(10)
        assert_is_the_product(raster, cloudy=level == "2A")
    assert [source.stem for source in find_rasters(tmp_path)] == [folder.stem] == [find_rasters(archive)[0].stem]


def test_sentinel2_bands_by_name_and_clouds_on_request(write_safe):
    folder = write_safe("2A", 1000)
    assert_is_the_product(open_raster(folder, ["red", "B8a", "b2"], cloud_mask=False), cloudy=False)
    assert open_raster(folder, ["B11"]).transform == place(20)


def test_a_model_of_plain_exports_takes_a_product(write_safe, write_raster):
    export = np.arange(100, 868, dtype="uint16").reshape(3, 16, 16)
    preprocessing = Preprocessing.measure(
        [write_raster("a.tif", export, names=["B4", "B11", "B2"], transform=place(10))]
    )
    assert_is_the_product(preprocessing.open(write_safe("2A", 1000)), cloudy=True, unit=1)


def test_a_band_missing_from_a_product_is_named(write_safe):
    folder = write_safe("2A", 0)
    next(folder.rglob("*B04_10m.jp2")).unlink()
    with pytest.raises(DataError, match="no band 'B04'"):
        open_raster(folder, ["B04"])


def test_a_truncated_zip_is_named(tmp_path):
    (tmp_path / "S2A.zip").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(DataError, match=r"S2A\.zip.*truncated"):
        open_raster(tmp_path / "S2A.zip")


def test_landsat_as_a_folder_and_as_a_tar(write_raster, tmp_path):
    name = "LC08_L2SP_190028_20220301_20220309_02_T1"
    for band in ("SR_B4", "SR_B5", "ST_B10", "ST_QA", "QA_RADSAT"):
        write_raster(f"{name}/{name}_{band}.TIF", np.array([[10000, 10000, 0]], "uint16"))
    write_raster(f"{name}/{name}_QA_PIXEL.TIF", np.array([[21824, 22280, 21824]], "uint16"))
    factors = [
        ("REFLECTANCE", 4, 2.75e-5, -0.2),
        ("REFLECTANCE", 5, 2.75e-5, -0.2),
        ("TEMPERATURE", "ST_B10", 0.003, 149),
    ]
    lines = [
        f"{kind}_MULT_BAND_{band} = {scale}\n{kind}_ADD_BAND_{band} = {offset}\n"
        for kind, band, scale, offset in [*factors, ("REFLECTANCE", 4, 2e-5, -0.1)]
    ]
    (tmp_path / name / f"{name}_MTL.txt").write_text("".join(lines))
    for source in (tmp_path / name, shutil.make_archive(tmp_path / name, "tar", tmp_path / name)):
        raster = open_raster(source)
        assert (raster.band_names, raster.source.stem) == (("B4", "B5", "B10"), name)
        np.testing.assert_allclose(raster.read()[:, 0], [[v, np.nan, np.nan] for v in (0.075, 0.075, 179)], rtol=1e-6)


def test_a_cloud_mask_as_a_band_or_a_file(write_raster):
    values = np.array([[[5, 6]], [[4, 8]]], "uint16")
    np.testing.assert_array_equal(
        open_raster(write_raster("a.tif", values, names=["B2", "SCL"])).read(), [[[5, np.nan]]]
    )
    image = write_raster("b.tif", values[0])
    for mask in (write_raster("m.tif", values[1] - 4), write_raster("b_SCL.tif", values[1])):
        np.testing.assert_array_equal(open_raster(image, cloud_mask=mask).read(), [[[5, np.nan]]])


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_slovenia_as_one_file_a_band_with_an_offset(real_data, write_raster, tmp_path, scale):
    original = open_raster(real_data / "slovenia" / "scene_2.tif")
    names = "B01 B02 B03 B04 B05 B06 B07 B08 B8A B09 B10 B11 B12"
    for name, values in zip(names.split(), original.read().astype("uint16") + 1000, strict=True):
        write_raster(f"scene/{name}.tif", values, transform=original.transform, scale=scale, offset=-1000 * scale)
    np.testing.assert_array_equal(Preprocessing.measure([original]).open(tmp_path / "scene").read(), original.read())


@pytest.mark.parametrize(
    ("name", "clear", "hidden"),
    [
        ("QA60", [0, 512], [1024, 2048, 3072]),
        # Cirrus is reserved. Snow, water and aerosol levels hide nothing, and 255 is the fill.
        ("Fmask", [0, 1, 16, 32, 64, 192], [2, 4, 8, 66, 255]),
        ("QA_PIXEL", [21824, 21952, 30048], [1, 21826, 22280, 23888, 54596]),
        ("SCL", [2, 4, 5, 6, 7, 11], [0, 1, 3, 8, 9, 10]),
    ],
)
def test_the_codes_of_each_providers_cloud_mask(write_raster, name, clear, hidden):
    codes = np.array([clear + hidden], np.uint16)
    raster = open_raster(write_raster("a.tif", np.stack([np.ones_like(codes), codes]), names=["B04", name]))
    assert np.isnan(raster.read()).tolist() == [[[False] * len(clear) + [True] * len(hidden)]]
