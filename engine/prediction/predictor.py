"""Predicting an array or a scene of any size, in overlapping windows."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from engine.prediction.legend import Legend
from engine.prediction.loading import load_network
from engine.prediction.network import Network
from engine.prediction.symmetry import average_views
from imagery import Preprocessing, Raster
from imagery.pictures import read_picture
from imagery.sources import SourceLike
from imagery.tiling import Blender, Tile, Tiling, spans

if TYPE_CHECKING:
    from imagery import Objects

OVERLAP = 64
OBJECT_OVERLAP, LEAST_OBJECT_OVERLAP = 128, 8
Reader = Callable[[int, int, int, int], np.ndarray]
Key = TypeVar("Key")


class Answer(NamedTuple):
    """A window's pixels, and what the network made of them: nothing, if they are all nodata."""

    image: np.ndarray
    maps: Any  # Or an object model's `Objects`.


class Predictor:
    """A trained model with its settings for prediction.

    Args:
        model: a checkpoint or an exported `.onnx` file.
        window: the longest side given to the network at once. By default, what suits the model.
        overlap: the pixels that neighbouring windows share.
        tta: average over the eight flips and turns.
        threshold: for a model of two classes, the probability above which a pixel has the second.
            For an object model, the score that an object must reach.
        resample: bring scenes to the pixel size of training.
    """

    def __init__(
        self,
        model: str | Path | Network,
        *,
        window: int | None = None,
        overlap: int | None = None,
        tta: bool = False,
        threshold: float | None = None,
        resample: bool = True,
        device: str = "auto",
        runtime: str = "auto",
        trust: bool = False,
    ) -> None:
        self.network = model if isinstance(model, Network) else load_network(model, device, runtime, trust)
        self.preprocessing = Preprocessing.from_dict(self.network.card.preprocessing)
        self.legend = Legend(self.network, threshold)
        self.window = self.network.window if window is None else window
        usual_overlap = OBJECT_OVERLAP if self.gives_objects else OVERLAP
        self.overlap = min(usual_overlap, self.window // 2) if overlap is None else overlap
        self.tta, self.resample = tta, resample
        spans(1, self.window, self.overlap)  # Refuses a wrong pair now.
        if self.gives_objects and tta:
            raise ValueError("tta averages maps, and an object model gives none")
        if self.gives_objects and self.overlap < LEAST_OBJECT_OVERLAP:
            raise ValueError(f"objects are joined where windows overlap, which needs {LEAST_OBJECT_OVERLAP} px or more")

    @property
    def gives_objects(self) -> bool:
        return self.network.card.finds_objects

    @property
    def is_classifier(self) -> bool:
        return self.network.card.task == "classification"

    @property
    def settings(self) -> tuple[object, ...]:
        """All that the results depend on. A network with no file behind it can't be told from another."""
        model = self.network.digest or os.urandom(16)
        return model, self.window, self.overlap, self.tta, self.legend.threshold, self.resample

    def maps(self, image: np.ndarray | SourceLike) -> np.ndarray:
        """Float32 K×H×W maps, named by `legend.band_names`, with NaN for no data. A classifier gives K scores.

        `image` is C×H×W raw values, with NaN or a mask for no data, or else a raster. The maps of a raster are on the
        grid of `open(image)`. They are held in memory: `predict_files` writes those of any size.
        """
        if self.gives_objects:
            raise ValueError("an object model gives no maps or labels: call `objects`")
        if not self.is_classifier:
            return self._assemble(*self._reader(image))
        if isinstance(image, np.ndarray):
            return self.run(_resized(self._checked(image), self.preprocessing.size)[None])[0]
        return self.run(read_picture(image, self.preprocessing)[None])[0]

    def objects(self, image: np.ndarray | SourceLike, boxes: "Objects | None" = None) -> "Objects":
        """An object model's objects, in the pixels that `maps` would have. A PolygonRNN outlines `boxes`."""
        from engine.prediction.object_search import search

        self.check_boxes(boxes is not None)
        if not self.gives_objects:
            raise ValueError(f"a model of the task {self.network.card.task} gives no objects: call `maps` or `labels`")
        return search(self, *self._reader(image), boxes)

    def check_boxes(self, are_given: bool) -> None:
        if (task := self.network.card.task) == "polygon_rnn" and not are_given:
            raise ValueError("a PolygonRNN doesn't find objects, but outlines boxes: give them with --boxes LAYER")
        if task != "polygon_rnn" and are_given:
            raise ValueError(f"boxes are for a PolygonRNN to outline, and this model's task is {task}")

    def labels(self, image: np.ndarray | SourceLike) -> np.ndarray:
        """H×W label values as in the training data, and `legend.nodata` where there is no data."""
        maps = self.maps(image)
        if self.is_classifier:
            return np.array(self.network.card.label_values)[maps.argmax()]
        return self.legend.labels(maps, ~np.isnan(maps[0]))

    def open(self, source: SourceLike) -> Raster:
        """A scene as the network sees it."""
        return self.preprocessing.open(source, self.resample)

    def tiling(self, height: int, width: int) -> Tiling:
        return Tiling(height, width, self.window, self.overlap)

    def run(self, images: np.ndarray, *given: Any) -> Any:
        """The network's answer to one N×C×H×W batch."""
        images = np.ascontiguousarray(images)
        if self.gives_objects:
            return self.network.run(images, *given)
        answer = (
            average_views(self.network.run, images, self.legend.has_field) if self.tta else self.network.run(images)
        )
        if len(answer) != len(images):  # A network of one size takes a larger window for several scrambled ones.
            raise ValueError(f"the network takes windows of at most {self.network.window} px: lower --window")
        if not np.isfinite(answer.sum()):
            raise ValueError("the network gives inf or NaN: its weights are broken, or the pixel values are extreme")
        return answer

    def _reader(self, image: np.ndarray | SourceLike) -> tuple[Reader, int, int]:
        """With the height and the width."""
        if isinstance(image, np.ndarray):
            pixels = self._checked(image)
            return lambda row, col, h, w: pixels[:, row : row + h, col : col + w], pixels.shape[1], pixels.shape[2]
        raster = self.open(image)
        return raster.read, raster.height, raster.width

    def _checked(self, image: np.ndarray) -> np.ndarray:
        bands = self.preprocessing.band_names
        pixels = np.ma.array(image, np.float32, ndmin=3).filled(np.nan)
        if pixels.ndim != 3 or len(pixels) != len(bands) or not pixels.size:
            raise ValueError(
                f"the model takes an array of {len(bands)} bands ({', '.join(bands)}) × rows × columns, "
                f"not of shape {np.shape(image)}"
            )
        return np.where(np.isfinite(pixels).all(axis=0), pixels, np.float32(np.nan))

    def _assemble(self, read: Reader, height: int, width: int) -> np.ndarray:
        whole = np.full((len(self.legend.band_names), height, width), np.nan, np.float32)
        work = ((tile, read, tile, ()) for tile in self.tiling(height, width))
        with closing(Blender()) as blender, closing(answers(work, self.run)) as stream:
            for tile, future in stream:
                image, maps = future.result()
                if maps is not None:
                    block = blender.add(tile, maps)
                    rows, cols = block.maps.shape[1:]
                    target = whole[:, block.row : block.row + rows, block.col : block.col + cols]
                    np.copyto(target, block.maps, where=~np.isnan(image[0, :rows, :cols]))
        return whole


def _resized(image: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    """With the filter that pictures are read through, which is Pillow's bilinear one."""
    if size is None or size == image.shape[1:]:
        return image
    return np.array([Image.fromarray(band).resize(size[::-1], Image.Resampling.BILINEAR) for band in image])


def answers(
    work: Iterable[tuple[Key, Reader, Tile, tuple[Any, ...]]], run: Callable[..., Any], runners: int = 1
) -> Generator[tuple[Key, Future[Answer]], None, None]:
    """Read and run windows a little ahead of the caller, each stage in a thread of its own, and yield them in order.

    The last item of each piece of work is what `run` is given beside the pixels.
    """

    def answer(reading: Future[np.ndarray], given: tuple[Any, ...]) -> Answer:
        image = reading.result()
        return Answer(image, None if np.isnan(image[0]).all() else run(image[None], *given)[0])

    reader, runner = ThreadPoolExecutor(1, "read"), ThreadPoolExecutor(runners, "network")
    try:
        started = (
            (key, runner.submit(answer, reader.submit(read, *tile.window), given)) for key, read, tile, given in work
        )
        ahead = deque(itertools.islice(started, runners + 1))
        while ahead:
            ahead.extend(itertools.islice(started, 1))
            yield ahead.popleft()
    finally:
        runner.shutdown(cancel_futures=True)
        reader.shutdown(cancel_futures=True)
