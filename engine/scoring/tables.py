"""The scores as tables for a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

POLYGON_SCORES = {
    "quality": "found, well placed and simple: the pairs' C-IoU over the mean count",
    "iou": "of all true and all predicted ground",
    "f1_50": "of the pairs, which match at an IoU above 0.5",
    "f1_75": "above 0.75",
    "precision": "matched / predicted",
    "recall": "matched / true",
    "c_iou": "a pair's IoU, less for a wrong number of vertices",
    "vertex_ratio": "predicted / true vertices",
    "polis": "{unit} from a vertex to its partner's outline",
    "angle": "degrees from the nearest true wall",
    "max_tangent_angle": "degrees, the worst of each polygon",
    "ap": "COCO average precision, IoU 0.50 to 0.95",
    "ar": "COCO average recall",
    "overlap": "{unit}² under more than one prediction",
    "invalid": "predictions that are not valid polygons",
}
LARGEST_MATRIX = 12


def print_scores(scores: dict[str, Any]) -> None:
    # Never narrower than a table: rich would cut its figures short.
    console = Console(highlight=False, width=1000)
    for table in _pixel_tables(scores) if "confusion" in scores else _polygon_tables(scores):
        console.print(table)


def _polygon_tables(scores: dict[str, Any]) -> list[Table | Text]:
    rows = [[name, scores[name], text.format(unit=scores["unit"])] for name, text in POLYGON_SCORES.items()]
    table = _table(["score", "value", "meaning"], rows)
    table.columns[2].justify = "left"
    counts = "{true:,} true and {predicted:,} predicted: {matched:,} matched, {missed:,} missed, {new:,} new\n"
    return [Text(counts.format(**scores)), table]


def _pixel_tables(scores: dict[str, Any]) -> list[Table | Text]:
    columns = "value", "iou", "f1", "precision", "recall", "true_pixels", "predicted_pixels"
    classes = [{**row, "value": str(row["value"])} for row in scores["classes"]]
    rows = [[row["name"], *(row[name] for name in columns)] for row in classes]
    for row in rows:
        row[2] = "absent" if row[2] is None else row[2]
    rows.append(["mean", "", scores["mean_iou"], scores["mean_f1"]])
    summary = Text("{pixels:,} pixels, accuracy {accuracy:.3f}\n".format(**scores))
    tables: list[Table | Text] = [summary, _table(["class", *columns], rows), Text()]
    names = [row["name"] for row in classes]
    if len(names) > LARGEST_MATRIX:
        return [*tables, Text("--json gives the confusion matrix.")]
    counts = [[name, *row] for name, row in zip(names, scores["confusion"], strict=True)]
    return [*tables, _table(["true \\ predicted", *names], counts)]


def _table(header: list[str], rows: list[list[Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for i, name in enumerate(header):
        table.add_column(Text(name), justify="right" if i else "left")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: Any) -> Text:
    """As Text, a class name such as `water [deep]` is not taken for markup."""
    return Text("-" if value is None else format(value, {int: ",", str: ""}.get(type(value), ".3f")))
