from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from engine.prediction import Predictor


@pytest.mark.parametrize("runtime", ["onnx", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_per_pixel_model_in_windows_equals_the_whole_image(checkpoint, noise, runtime):
    image = noise(1000, 777)
    logits = (image - 100.0) / 50 + np.reshape([2e-3, 1e-3, 0], (3, 1, 1))
    where = {"device": "cuda"} if runtime == "cuda" else {"device": "cpu", "runtime": runtime}
    maps = Predictor(checkpoint(), window=256, **where).maps(image)
    np.testing.assert_allclose(maps, np.exp(logits) / np.exp(logits).sum(axis=0), atol=1e-6)


def test_overlap_hides_the_seams_of_a_model_that_sees_its_neighbours(model, noise):
    image = noise(300, 300)
    whole = model("roofs", blur=5, window=512).maps(image)
    assert np.abs(model("roofs", blur=5, overlap=0).maps(image) - whole).max() > 0.2
    assert np.abs(model("roofs", blur=5, overlap=64).maps(image) - whole).max() < 1e-3


def test_nodata_stays_nodata_and_its_windows_are_not_run(model, noise, brightest):
    image = np.ma.array(noise(128, 600))
    image[1, :, 90:] = np.ma.masked
    predictor = model()
    labels = predictor.labels(image)
    assert len(predictor.seen) == 1
    assert (labels[:, 90:] == 255).all()
    np.testing.assert_array_equal(labels[:, :90], brightest(image.data[:, :, :90]))


def test_a_raster_gives_what_its_pixels_give(model, noise, scene):
    image = noise(150, 140)
    np.testing.assert_array_equal(model().maps(scene("a.tif", image)), model().maps(image))


def test_flips_and_turns_turn_the_frame_field_too(model):
    def along_the_slope(images):
        """A field that follows the image, so it is the same from every view if each is turned back rightly."""
        rows, cols = np.gradient(images[:, 0].astype(float), axis=(1, 2))
        u = (rows + 1j * cols) / np.hypot(rows, cols)
        c0, c2 = u**4 * -0.25, -(u**2 - 0.25 * u**2)  # The roots u and i·u/2.
        return np.stack([*images.swapaxes(0, 1), c0.real, c0.imag, c2.real, c2.imag], 1).astype(np.float32)

    network = replace(model("field").network, run=along_the_slope)
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((3, 40, 56)), 2)
    np.testing.assert_allclose(Predictor(network, tta=True).maps(image), Predictor(network).maps(image), atol=1e-5)


def test_flips_and_turns_are_all_eight(model):
    network = replace(model("roofs").network, run=lambda images: np.roll(images[:, :1], (1, 2), (2, 3)))
    image = np.zeros((3, 9, 9))
    image[:, 4, 4] = 8
    knights_moves = np.hypot(*np.mgrid[-4:5, -4:5]) == 5**0.5
    np.testing.assert_array_equal(Predictor(network, tta=True).maps(image)[0], knights_moves)


def test_a_threshold_moves_the_border(model):
    image = np.broadcast_to([[[50, 100, 150, 250]]], (3, 1, 4))
    assert model("roofs").labels(image).tolist() == [[0, 0, 1, 1]]
    assert model("roofs", threshold=0.3).labels(image).tolist() == [[0, 1, 1, 1]]


def test_mistakes_are_named(model, noise):
    with pytest.raises(ValueError, match=r"3 bands \(red, green, blue\).*\(20, 30, 3\)"):
        model().maps(noise(20, 30).transpose(1, 2, 0))
    with pytest.raises(ValueError, match="two classes; this one has 3"):
        model(threshold=0.3)
    with pytest.raises(ValueError, match="between 0 and 1, not 50"):
        model("roofs", threshold=50)
    with pytest.raises(ValueError, match="gives inf or NaN"):
        Predictor(replace(model().network, run=lambda images: images * np.nan)).maps(noise(8, 8))
