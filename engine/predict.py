"""`mansard predict`: from a model and scenes of any size to maps and polygons."""

import argparse
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.cli import command
from engine.machine import tune_process

if TYPE_CHECKING:
    from engine.prediction import Predictor

log = logging.getLogger(__name__)


def _folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("it is a local folder. A PostGIS address goes after --table.")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mansard predict", description="Turn scenes into maps and polygons.")
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, or an .onnx file from `mansard export`")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="rasters, folders or patterns")
    parser.add_argument("-o", "--output", metavar="DIR", type=_folder, required=True, help="the folder to write to")

    add = parser.add_argument_group("what to write").add_argument
    add("--maps", action="store_true", help="also write the probabilities and the frame field, as <stem>.maps.tif")
    add("--polygons", metavar="CLASS", nargs="*", help="outline these classes of a land-cover model, or all of them")
    add("--no-polygons", dest="polygons", action="store_const", const=False, help="write only rasters")
    add("--method", choices=("walls", "asm", "acm", "simple"), help="how objects are outlined (default: walls)")
    add("--format", choices=("gpkg", "geojson", "shp", "fgb"), help="the polygons' file format (default: gpkg)")
    add("--table", metavar="URL", help="also write the polygons to this PostGIS table")
    add("--threshold", type=float, help="the probability or score that makes an object (default: 0.5)")
    add("--boxes", metavar="LAYER", help="for a PolygonRNN: a vector file or table of the boxes to outline")
    add("--area", metavar="FILE", help="predict only inside the polygons of this vector file or table")
    add("--separate", action="store_true", help="don't join inputs that adjoin into one scene")
    add("--overwrite", action="store_true", help="also redo the outputs that are finished")

    add = parser.add_argument_group("how to run the model").add_argument
    add("--tta", action="store_true", help="average over the eight flips and turns, in eight times the time")
    add("--window", type=int, metavar="PX", help="the longest side run at once (default: what suits the model)")
    add("--overlap", type=int, metavar="PX", help="what neighbouring windows share (default: 64, or 128 for objects)")
    add("--no-resample", dest="resample", action="store_false", help="keep a pixel size that differs from training's")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--runtime", choices=("auto", "onnx", "torch"), default="auto", help="by default onnx on a CPU, torch on a GPU")
    add("--trust", action="store_true", help="let a checkpoint build a model from code that isn't ours")
    add("--config", metavar="YAML", help="attach the handlers that it lists under `callbacks` to the predict events")
    return parser


@command
def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    started = time.monotonic()
    if args.output.exists() and not args.output.is_dir():
        raise ValueError(f"--output must be a folder, but {args.output} is a file")

    from engine.prediction import Predictor, Products, conclude, predict_files

    handlers = _configured_handlers(args)
    settings = "window", "overlap", "tta", "threshold", "resample", "device", "runtime", "trust"
    predictor = Predictor(args.model, **{name: getattr(args, name) for name in settings})
    if args.method or args.format:
        handlers.append(_polygonizer(args, predictor, handlers))
    if predictor.network.runtime.startswith("PyTorch"):
        tune_process()
    log.info("Running %s with %s.", args.model, predictor.network.runtime)
    polygons = True if args.polygons == [] else args.polygons
    config = Path(args.config).read_bytes().hex() if args.config else ""
    products = Products(args.maps, polygons, args.area, args.separate, args.overwrite, config, args.boxes, args.table)
    report = predict_files(predictor, args.inputs, args.output, products, handlers)
    conclude(report, args.output, time.monotonic() - started)
    return 0


def _configured_handlers(args: argparse.Namespace) -> list[Any]:
    if not args.config:
        return []
    from engine.config import load_handlers

    return load_handlers(args.config)


def _polygonizer(args: argparse.Namespace, predictor: "Predictor", handlers: list[Any]) -> Any:
    from callbacks.polygonizers import PolygonizerCallback
    from engine.prediction.plan import polygonizer_class

    if any(isinstance(handler, PolygonizerCallback) for handler in handlers):
        raise ValueError(f"{args.config} has a polygonizer handler: give it the `method` and `file_format` there")
    if args.method and predictor.gives_objects:
        raise ValueError("--method is for outlining maps, and an object model gives its own outlines")
    if args.method and not predictor.legend.finds_objects:
        raise ValueError("--method is for outlining objects, and this model gives classes")
    if args.polygons is None and not predictor.legend.finds_objects:
        raise ValueError("--format is for polygons, which a land-cover model gives with --polygons")
    method = {"method": args.method} if args.method else {}
    return polygonizer_class(predictor)(file_format=args.format or "gpkg", **method)


if __name__ == "__main__":
    raise SystemExit(main())
