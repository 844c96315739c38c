"""From files to files: the work of `engine.predict`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from callbacks.polygonizers import PolygonizerCallback
from engine.prediction.classify import classify
from engine.prediction.ledger import Ledger
from engine.prediction.observers import Observers
from engine.prediction.plan import Order, Products, Report, plan
from engine.prediction.predictor import Predictor, answers
from engine.prediction.ranks import Ranks, Run
from engine.prediction.scene import Scene, SceneRun
from engine.prediction.table import copy_layers
from imagery import DataError, Source, find_rasters, limit_cache
from imagery.raster_file import CACHE_MEGABYTES
from imagery.sources import SourceLike

SMALLEST_CACHE, LARGEST_CACHE = 32, 768  # Megabytes.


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
    polygonizers = [handler for handler in handlers if isinstance(handler, PolygonizerCallback)]
    if len(polygonizers) > 1:
        raise ValueError("give one polygonizer handler; for other methods, save the maps and run `mansard polygonize`")
    others = [handler for handler in handlers if handler not in polygonizers]
    observers = Observers(others, ranks, ledger.output)
    report = Report()
    predictor.check_boxes(products.boxes is not None)
    sources = _find_sources(inputs, ledger, report)
    if predictor.is_classifier:
        if products.maps or products.polygons or products.area or products.table:
            raise ValueError("a classifier gives one class a picture: it has no maps, polygons or area")
        return classify(predictor, sources, ledger, ranks, observers, report)

    order = Order(predictor, products, ledger, polygonizers[0] if polygonizers else None, others)
    jobs = ranks.gather(None if ranks.rank else plan(order, sources, report))[0] or []
    if ranks.rank:
        report = Report()
        order.focus(sheet for job in jobs for sheet in job.mosaic.sheets)
    shared, own = ranks.deal([job.pixels for job in jobs], smallest_to_share=predictor.window**2)
    kind = _scene_class(predictor)
    together = [] if ranks.rank else [kind(jobs[index], order, report) for index in shared]
    alone = [kind(jobs[index], order, report) for index in own]
    shared_bytes = max((job.mosaic.bytes_to_cache(predictor.window) for job in jobs), default=0)
    with _block_cache(shared_bytes), observers.watching(sum(len(scene.tiles) for scene in together + alone)):
        if ranks.rank:
            ranks.serve(predictor.run)
        else:
            with ranks.pooled(predictor.run) as run:
                _run_scenes(together, run, ranks.size, observers)
        _run_scenes(alone, predictor.run, 1, observers)
    report.stopped = observers.state.stop_reason
    report = Report.join(ranks.gather(report))
    if order.table and not ranks.rank:
        copy_layers(order, order.table, report)
    return report


def _scene_class(predictor: Predictor) -> type[Scene]:
    if not predictor.gives_objects:
        return SceneRun
    from engine.prediction.object_scene import ObjectSceneRun  # It imports torch, which an export does without.

    return ObjectSceneRun


@contextmanager
def _block_cache(needed_bytes: int) -> Iterator[None]:
    """Tiles are read once, so a larger cache would only fill up. Strips that don't fit are decoded again and again."""
    limit_cache(min(SMALLEST_CACHE + needed_bytes * 5 // 4 // 2**20, LARGEST_CACHE))
    try:
        yield
    finally:
        limit_cache(CACHE_MEGABYTES)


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


def _run_scenes(scenes: list[Scene], run: Run, runners: int, observers: Observers) -> None:
    """One stream of windows runs through all the scenes, so the network goes on while a scene's files are closed."""
    work = (
        ((scene, tile), scene.read, tile, scene.given(tile))
        for scene in scenes
        for tile in scene.tiles
        if not scene.is_closed
    )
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
                    observers.batch_done(*scene.as_batch(tile, future.result(), finished))
    finally:
        if scene:
            scene.close()


@contextmanager
def _failing_alone(scene: Scene) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        scene.report.failed[scene.job.name] = str(error)
        scene.close()
