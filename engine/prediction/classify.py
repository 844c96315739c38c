"""A classifier's answer to each picture, as a table."""

import csv
import heapq
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from engine.files import atomic_path, spreadsheet_text
from engine.prediction.ledger import Ledger, place_of
from engine.prediction.naming import Namer
from engine.prediction.observers import Observers
from engine.prediction.plan import Report
from engine.prediction.predictor import Predictor
from engine.prediction.ranks import Ranks
from imagery import Source
from imagery.pictures import read_picture

BATCH_SIZE = 32


def classify(
    predictor: Predictor, sources: Sequence[Source], ledger: Ledger, ranks: Ranks, observers: Observers, report: Report
) -> Report:
    """Write predictions.csv: for each picture its class, the score of that class, and those of all the classes."""

    def read(start: int) -> dict[int, np.ndarray]:
        pictures = {}
        for index, source in enumerate(sources[start : start + BATCH_SIZE], start):
            try:
                pictures[index] = read_picture(source, predictor.preprocessing)
            except (ValueError, OSError) as error:
                report.failed[str(source)] = str(error)
        return pictures

    starts = range(0, len(sources), BATCH_SIZE)[ranks.rank :: ranks.size]
    scored: list[tuple[int, np.ndarray]] = []
    with observers.watching(len(starts)), ThreadPoolExecutor(1, "read") as reader:
        reading = reader.submit(read, starts[0] if starts else len(sources))
        for start in starts:
            pictures, reading = reading.result(), reader.submit(read, start + starts.step)
            if pictures:
                images = np.stack(list(pictures.values()))
                scores = predictor.run(images)
                scored += zip(pictures, scores, strict=True)
                if observers.want_batches:
                    batch = {"image": images, "path": [str(sources[index]) for index in pictures]}
                    observers.batch_done(batch, {"scores": scores})
            observers.advance(str(sources[start]))
            if observers.state.stop_reason:
                report.stopped = observers.state.stop_reason
                break

    scored = list(heapq.merge(*ranks.gather(scored), key=lambda item: item[0]))
    if scored and ranks.rank == 0:
        namer, places = Namer(ledger, sources), list(map(place_of, sources))
        report.written = namer.reserve("predictions", [".csv"], dict(zip(places, places, strict=True)))
        ledger.note_origins(namer.origins)
        ledger.claim(report.written)
        names = predictor.network.card.class_names
        with atomic_path(report.written[0]) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file)
            table.writerow(["file", "class", "score", *(f"score_{name}" for name in names)])
            for index, scores in scored:
                texts = map(spreadsheet_text, (str(sources[index]), names[scores.argmax()]))
                table.writerow([*texts, *(f"{score:.6f}" for score in (scores.max(), *scores))])
        ledger.finish(report.written, "")
    return Report.join(ranks.gather(report))
