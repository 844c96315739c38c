"""From files to files: the work of `engine.predict`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from callbacks.polygonizers import FrameFieldPolygonizerCallback
from engine.prediction.classify import classify
from engine.prediction.ledger import Ledger
from engine.prediction.observers import Observers
from engine.prediction.plan import Order, Products, Report, plan
from engine.prediction.predictor import Predictor, answers
from engine.prediction.ranks import Ranks, Run
from engine.prediction.scene import SceneRun
from imagery import DataError, Source, find_rasters
from imagery.mosaic import cropped
from imagery.raster_file import Window
from imagery.sources import SourceLike
from imagery.tiling import Block


def predict_files(
    predictor: Predictor,
    inputs: SourceLike | Iterable[SourceLike],
    output: str | Path,
    products: Products | None = None,
    handlers: Sequence[Any] = (),
) -> Report:
    """Predict files, folders and patterns into the folder `output`, in bounded memory. What is finished is skipped.

    An input that fails doesn't stop the others: see the report's `failed`. Under torchrun, every rank calls this.
    """
    ranks, ledger, products = Ranks(), Ledger(Path(output)), products or Products()
    polygonizers = [handler for handler in handlers if isinstance(handler, FrameFieldPolygonizerCallback)]
    if len(polygonizers) > 1:
        raise ValueError("give one polygonizer handler; for other methods, save the maps and run `mansard polygonize`")
    others = [handler for handler in handlers if handler not in polygonizers]
    observers = Observers(others, ranks, ledger.output)
    report = Report()
    sources = _find_sources(inputs, ledger, report)
    if predictor.is_classifier:
        if products.maps or products.polygons or products.area:
            raise ValueError("a classifier gives one class a picture: it has no maps, polygons or area")
        return classify(predictor, sources, ledger, ranks, observers, report)

    order = Order(predictor, products, ledger, polygonizers[0] if polygonizers else None, others)
    jobs = ranks.gather(None if ranks.rank else plan(order, sources, report))[0] or []
    report = Report() if ranks.rank else report
    shared, own = ranks.deal([job.pixels for job in jobs], smallest_to_share=predictor.window**2)
    together = [] if ranks.rank else [SceneRun(jobs[index], order, report) for index in shared]
    alone = [SceneRun(jobs[index], order, report) for index in own]
    with observers.watching(sum(len(scene.tiles) for scene in together + alone)):
        if ranks.rank:
            ranks.serve(predictor.run)
        else:
            with ranks.pooled(predictor.run) as run:
                _run_scenes(together, run, ranks.size, observers)
        _run_scenes(alone, predictor.run, 1, observers)
    report.stopped = observers.state.stop_reason
    return Report.join(ranks.gather(report))


def _find_sources(inputs: SourceLike | Iterable[SourceLike], ledger: Ledger, report: Report) -> list[Source]:
    entries: list[Any] = [inputs] if isinstance(inputs, Source | str | os.PathLike) else list(inputs)
    found = []
    for entry in entries:
        try:
            find_rasters(entry)
        except (ValueError, OSError) as error:
            if len(entries) == 1:
                raise
            report.failed[str(entry)] = str(error)
        else:
            found.append(entry)
    # A folder of inputs may hold what an earlier run made of them.
    sources = [source for source in (find_rasters(found) if found else []) if not ledger.owns(Path(source.path))]
    if not sources and not report.failed:
        raise DataError(f"the inputs are all outputs of an earlier run into {ledger.output}: choose another folder")
    return sources


def _run_scenes(scenes: list[SceneRun], run: Run, runners: int, observers: Observers) -> None:
    """One stream of windows runs through all the scenes, so the network goes on while a scene's files are closed."""
    work = (((scene, tile), scene.read, tile) for scene in scenes for tile in scene.tiles if not scene.is_closed)
    scene = None
    try:
        with closing(answers(work, run, runners)) as stream:
            for (scene, tile), future in stream:
                if observers.state.stop_reason:
                    break
                if scene.is_closed:
                    continue
                finished = None
                with _failing_alone(scene):
                    finished = scene.add(tile, future.result())
                observers.advance(scene.job.name)
                if finished and observers.want_batches:
                    observers.batch_done(*_as_batch(scene, future.result().image, *finished))
    finally:
        if scene:
            scene.close()


@contextmanager
def _failing_alone(scene: SceneRun) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        scene.report.failed[scene.job.name] = str(error)
        scene.close()


def _as_batch(scene: SceneRun, image: np.ndarray, block: Block, valid: np.ndarray) -> tuple[dict[str, Any], ...]:
    """A block as handlers see it: a batch of one, so that each pixel of the scene comes by once."""
    height, width = valid.shape
    batch = {
        "image": image[None, :, :height, :width],
        "valid": valid[None],
        "path": [scene.job.name],
        "row": [block.row],
        "col": [block.col],
        "grid": [cropped(scene.mosaic.grid, Window(block.row, block.col, height, width))],
    }
    maps = block.maps[None]
    return batch, {"seg": maps[:, :-4], "crossfield": maps[:, -4:]} if scene.legend.has_field else {"seg": maps}
