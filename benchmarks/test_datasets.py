import pytest

from benchmarks.workloads.data import frame_field_lists, frame_field_samples, frame_field_tiles
from imagery import SceneDataset

CLASSES = {10: "building", 30: "road", 50: "cropland", 70: "forest", 100: "other"}


@pytest.fixture
def banepa(real_data):
    return real_data / "banepa" / "train.tif", real_data / "banepa" / "buildings.geojson"


@pytest.mark.parametrize("workload", [frame_field_samples, frame_field_tiles])
def test_48_samples_to_normalised_batches(benchmark, real_data, workload):
    assert benchmark(workload())["gt_field"].shape == (8, 2, 256, 256)


def test_48_samples_through_an_albumentations_list(benchmark, real_data):
    assert benchmark(frame_field_lists())["gt_field"].shape == (2, 256, 256)


@pytest.mark.parametrize("crop_size", [128, 512])
@pytest.mark.parametrize("targets", [(), ("gt_polygons_image", "gt_field"), ("distances", "sizes")], ids="+".join)
def test_a_crop_with_vector_labels(benchmark, banepa, targets, crop_size):
    dataset = SceneDataset(*banepa, crop_size=crop_size, samples_per_epoch=1)
    dataset.request(targets)
    assert set(benchmark(dataset.__getitem__, 0)) == {"image", "mask", "valid", *targets}


def test_a_crop_with_raster_labels(benchmark, real_data):
    folder = real_data / "korea" / "train"
    dataset = SceneDataset(folder / "images", folder / "labels", CLASSES, samples_per_epoch=1)
    assert benchmark(dataset.__getitem__, 0)["valid"].all()


def test_from_files_to_the_first_sample(benchmark, banepa):
    def start():
        dataset = SceneDataset(*banepa, samples_per_epoch=1)
        dataset.measure()
        return dataset[0]

    assert benchmark(start)["valid"].any()
