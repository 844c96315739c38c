import subprocess
import sys

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import Affine, warp
from rasterio.features import rasterize
from shapely import affinity, box

from engine.polygonize import main
from imagery import reproject

UTM = Affine(0.5, 0, 500000, 0, -0.5, 4000000)
HOUSE = box(500010, 3999990, 500020, 3999995).normalize()


@pytest.fixture
def run(tmp_path):
    def run(values, *options, output="out.gpkg", names=None, tags=None, scales=None, status=0, **profile):
        """Polygonize `values` as a file. Return the polygons, the fields and the CRS."""
        values = values.reshape(-1, *values.shape[-2:])
        count, height, width = values.shape
        profile = {"crs": "EPSG:32633", "transform": UTM, "dtype": values.dtype} | profile
        with rasterio.open(tmp_path / "maps.tif", "w", "GTiff", width, height, count, **profile) as file:
            file.write(values)
            file.descriptions, file.scales = names or file.descriptions, scales or file.scales
            file.update_tags(**tags or {})
        assert main([str(tmp_path / "maps.tif"), "--output", str(tmp_path / output), *options]) == status
        if status:
            assert [path.name for path in tmp_path.iterdir()] == ["maps.tif"]
            return None
        meta, _, wkb, columns = pyogrio.raw.read(tmp_path / output)
        fields = {name: column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
        return shapely.normalize(shapely.from_wkb(wkb)).tolist(), fields, meta["crs"]

    return run


def house(inside=1, outside=0, dtype="uint8"):
    values = np.full((40, 60), outside, dtype)
    values[10:20, 20:40] = inside
    return values


@pytest.mark.parametrize("method", ["walls", "simple", "acm", "asm"])
def test_every_method_gives_the_exact_rectangle(run, method):
    assert run(house(), "--method", method) == ([HOUSE], {"score": [1], "class": ["building"]}, "EPSG:32633")


@pytest.mark.parametrize(
    ("values", "options", "profile"),
    [
        (house(255), [], {}),
        (house(255), [], {"nodata": 0}),
        (house(7, dtype="int16"), [], {}),
        (house(0.9, 0.1, "float32"), [], {}),
        (house(90, 10), ["--full-scale", "100"], {}),
        (house(3, 5), ["--value", "3"], {}),
        (house(1, 255), ["--nodata", "255"], {}),
        (house(1, np.nan, "float32"), [], {"nodata": np.nan}),
        (np.stack([house(0), house(255), house(0)]), ["--band", "2"], {}),
        (np.stack([house(0), house(250)]), [], {"names": ("edge", "interior"), "scales": (0.004, 0.004)}),
    ],
)
def test_masks_as_other_tools_save_them(run, values, options, profile):
    (found,), _, _ = run(values, *options, **profile)
    assert found.equals_exact(HOUSE, 1e-6)


def test_probabilities_in_bytes(run):
    values = house(204, 51)
    values[35, :50] = np.arange(50)
    (found,), fields, _ = run(values, "--class-name", "=pool")
    assert found.equals_exact(HOUSE, 1e-6)
    assert fields == {"score": [0.8], "class": ["=pool"]}
    assert run(values, "--threshold", "0.85")[0] == run(values, "--min-area", "51")[0] == []


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "fgb", "geojson"])
def test_formats_twice_and_empty(run, suffix):
    for _ in range(2):
        found, _, crs = run(house(), output=f"out.{suffix}")
    assert crs == ("EPSG:4326" if suffix == "geojson" else "EPSG:32633")
    assert shapely.hausdorff_distance(reproject(np.array(found), crs, "EPSG:32633"), HOUSE).tolist() < [1e-6]
    assert len(found) == 1
    assert run(house(0), output=f"out.{suffix}")[0] == []


def test_a_crs_without_a_code_is_kept(run):
    crs = rasterio.CRS.from_proj4("+proj=laea +lat_0=12 +lon_0=34 +ellps=GRS80 +units=m")
    assert rasterio.CRS.from_user_input(run(house(), crs=crs)[2]) == crs


@pytest.mark.parametrize(
    ("crs", "step"),
    [
        ("EPSG:32633", 0.3),
        ("EPSG:4326", 3e-6),
        ("EPSG:3857", 0.6),
        ("+proj=utm +zone=33 +datum=WGS84 +units=ft", 1.0),
    ],
)
def test_the_same_houses_at_latitude_60_in_any_units(run, crs, step):
    x, y = 500000, 6651411
    houses = [
        affinity.rotate(box(x + 5, y - 20, x + 23, y - 10), 30),
        affinity.rotate(box(x + 9, y - 34, x + 14, y - 30), 50),
    ]
    speck = box(x + 25, y - 30, x + 26, y - 29)
    (left,), (top,) = warp.transform("EPSG:32633", crs, [x], [y])
    transform = Affine(step, 0, left, 0, -step, top)
    mask = rasterize(
        reproject(np.array([*houses, speck]), "EPSG:32633", crs), (140, 200), transform=transform, dtype="u1"
    )
    found, _, written_crs = run(mask, crs=crs, transform=transform)
    found = reproject(np.array(found), written_crs, "EPSG:32633")
    assert shapely.hausdorff_distance(found, houses).max() < 0.25
    for polygon in found:
        walls = np.diff(shapely.get_coordinates(polygon) @ [1, 1j])
        assert np.abs(np.angle(walls / np.roll(walls, 1), deg=True)) == pytest.approx([90] * 4, abs=0.01)


def test_classes_are_named_by_tags_bands_or_values(run):
    tags = {"CLASS_0": "water", "CLASS_30": "forest"}
    found, fields, _ = run(house(30), "--method", "classes", tags=tags)
    assert (found[0], fields["class"]) == (HOUSE, ["forest", "water"])
    assert run(house(30), "--method", "classes")[1]["class"] == ["30", "0"]
    shares = np.stack([house(0.2, 0.6, "float32"), house(0.8, 0.4, "float32")])
    _, fields, _ = run(shares, "--method", "classes", names=("water", "forest"))
    assert fields == {"score": [0.8, 0.6], "class": ["forest", "water"]}


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        (house(3, 5), [], ["maps.tif", "3, 5", "--value"]),
        (house(4.5, -6, "float32"), [], ["maps.tif", "-6, 4.5"]),
        (np.stack([house()] * 3), [], ["maps.tif", "--band"]),
        (house(255), ["--full-scale", "1"], ["maps.tif", "255"]),
        (house(), ["--threshold", "128"], ["threshold", "128"]),
        (house(), ["--method", "classes", "--threshold", "0.3"], ["--threshold"]),
        (house(), ["--output", "maps.kml"], ["maps.kml", ".gpkg"]),
    ],
)
def test_mistakes_are_named_and_leave_no_file(run, capsys, values, options, words):
    run(values, *options, status=2)
    message = capsys.readouterr().err
    assert all(word in message for word in words)
    assert "Traceback" not in message


def test_the_command_does_not_load_torch(run, tmp_path):
    run(house())
    script = "import sys; from engine.polygonize import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "maps.tif", "-o", tmp_path / "new.gpkg"], check=True)


def test_objects_that_are_tagged_as_nodata_are_not_lost_in_silence(run, capsys):
    assert run(house(255), nodata=255)[0] == []
    assert "give --nodata 0" in capsys.readouterr().err
    assert run(house(255), "--nodata", "0", nodata=255)[0] == [HOUSE]
