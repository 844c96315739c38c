"""Satellite scenes as they were published, from the config to a map."""

import numpy as np
import pytest
import rasterio

from engine import predict

SEGFORMER = {
    "_target_": "transformers.SegformerForSemanticSegmentation",
    "config": {
        "_target_": "transformers.SegformerConfig",
        "num_channels": 13,
        "num_labels": 5,
        "depths": [1] * 4,
        "decoder_hidden_size": 8,
        "hidden_sizes": [8] * 4,
        "num_attention_heads": [1] * 4,
        "sr_ratios": [1] * 4,
    },
}


def one_file_a_band(scene, folder):
    """As Sentinel-2 has stored its values since baseline 04.00: with 1000 added."""
    folder.mkdir()
    names = ["B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12"]
    with rasterio.open(scene) as source:
        for name, band in zip(names, source.read(), strict=True):
            with rasterio.open(folder / f"scene_{name}.tif", "w", **source.profile | {"count": 1}) as file:
                file.write(band + 1000, 1)
                file.scales, file.offsets = [source.scales[0]], [-1000 * source.scales[0]]


def mapped(scene):
    assert predict.main(["run/checkpoints/best.ckpt", str(scene), "--output", "maps", "--runtime", "torch"]) == 0
    with rasterio.open(f"maps/{scene.stem}.tif") as result:
        return result.read(1, masked=True)


@pytest.mark.parametrize("labels", [{"labels": "lulc.tif"}, {"labels": "LULC.gpkg", "class_field": "LULC_ID"}])
def test_slovenia_trains_on_13_bands_and_maps_alike_as_one_file_a_band(train, config, real_data, folder, labels):
    data = real_data / "slovenia"
    config["model"] = config["model"]["segmentation_model"] if "class_field" in labels else SEGFORMER
    config["train_dataset"] |= labels | {"images": str(data / "scene_*.tif"), "labels": str(data / labels["labels"])}
    assert train("val_dataset=null", "hyperparameters.validation_split=0.3") == 0
    one_file_a_band(data / "scene_2.tif", folder / "bands")
    assert np.array_equal(mapped(data / "scene_2.tif"), mapped(folder / "bands"))


def test_raleigh_keeps_its_nodata_and_its_label_values(train, config, real_data):
    scene = real_data / "raleigh/landsat7_2000.tif"
    config["model"] = config["model"]["segmentation_model"]
    config["train_dataset"] |= {"images": str(scene), "labels": str(real_data / "raleigh/landcover_1996.tif")}
    assert train("val_dataset=null", "loss={_target_: losses.FocalLoss, weight: auto}") == 0
    result = mapped(scene)
    with rasterio.open(scene) as source:
        assert np.array_equal(result.mask, source.read(masked=True).mask.any(0))
    assert set(result.compressed()) <= set(range(1, 8))
