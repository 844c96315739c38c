import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine
from rasterio.enums import ColorInterp

HALF_METRE = Affine(0.5, 0, 500000, 0, -0.5, 4000000)


@pytest.fixture
def write_raster(tmp_path):
    """Writes (bands ×) rows × columns under tmp_path. Other keywords are rasterio's."""

    def write(name, values, *, colours=None, names=None, scale=1, offset=0, mask=None, palette=None, **options):
        values = values[None] if values.ndim == 2 else values
        count, height, width = values.shape
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        options = {"crs": "EPSG:32633", "transform": HALF_METRE, **options}
        if path.suffix == ".jp2":
            options |= {"reversible": "YES", "quality": 100}
        with rasterio.open(path, "w", width=width, height=height, count=count, dtype=values.dtype, **options) as file:
            if colours:
                file.colorinterp = [ColorInterp[colour] for colour in colours]
            if names:
                file.descriptions = names
            if (scale, offset) != (1, 0):
                file.scales, file.offsets = [scale] * count, [offset] * count
            if palette:
                file.write_colormap(1, palette)
            file.write(values)
            if mask is not None:
                file.write_mask(mask)
        return path

    return write


@pytest.fixture
def write_vectors(tmp_path):
    """Writes a layer under tmp_path. Other keywords are its attribute columns."""

    def write(name, shapes, crs="EPSG:32633", layer=None, driver=None, **columns):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        values = [np.array(column, object if isinstance(column[0], str) else None) for column in columns.values()]
        wkb = shapely.to_wkb(np.array(shapes, object))
        pyogrio.raw.write(
            path, wkb, values, list(columns), layer=layer, driver=driver, geometry_type="Unknown", crs=crs
        )
        return path

    return write
