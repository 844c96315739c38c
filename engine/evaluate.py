"""Score a prediction against the truth: polygon by polygon for two vector files, and otherwise pixel by pixel."""

import argparse
import json

from engine.cli import command


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mansard evaluate", description=__doc__)
    parser.add_argument("truth", metavar="TRUTH", help="a class raster, a vector file or a PostGIS table")
    parser.add_argument("prediction", metavar="PREDICTION", help="likewise; its grid and CRS may differ")
    parser.add_argument("--grid", metavar="RASTER", help="score only its ground; distances are then in its pixels")
    parser.add_argument("--area", metavar="FILE", help="score only the ground inside these polygons")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")

    group = parser.add_argument_group("polygons against polygons")
    group.add_argument("--changes", metavar="FILE", help="write the matched, missed and new polygons as a layer")
    group.add_argument("--score-field", metavar="NAME", help="ranks the predictions for AP (default: score, if there)")
    group.add_argument(
        "--pixel-size",
        type=float,
        metavar="METRES",
        help="without --grid: polygons under 20 such pixels are not scored (default: 0.25)",
    )

    group = parser.add_argument_group("pixels")
    group.add_argument("--class-field", metavar="NAME", help="holds each polygon's class, as a value or a name")
    group.add_argument("--ignore", type=int, nargs="+", default=(), metavar="VALUE", help="true values to leave out")

    group = parser.add_argument_group("choosing features")
    for side in ("truth", "prediction", "area"):
        group.add_argument(f"--{side}-layer", metavar="NAME")
    for side in ("truth", "prediction"):
        group.add_argument(f"--{side}-where", metavar="SQL")
    return parser


@command
def main(argv: list[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    as_json = options.pop("json")

    from engine.scoring import evaluate
    from engine.scoring.tables import print_scores

    scores = evaluate(**options)
    if as_json:
        print(json.dumps(scores))
    else:
        print_scores(scores)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
