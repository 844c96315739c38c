"""`mansard export`: a checkpoint as one ONNX file that predicts from raw pixel values."""

import argparse
import logging
from pathlib import Path

from engine.cli import command
from engine.files import atomic_path

log = logging.getLogger(__name__)


@command
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("mansard export", description="Write a checkpoint as one ONNX file.")
    parser.add_argument("checkpoint", metavar="CKPT", type=Path)
    parser.add_argument("-o", "--output", metavar="FILE.onnx", type=Path, required=True)
    parser.add_argument("--trust", action="store_true", help="let the checkpoint build a model that isn't ours")
    args = parser.parse_args(argv)
    if args.output.suffix.lower() != ".onnx":
        raise ValueError(f"--output must end in .onnx, unlike {args.output}")

    from engine.bundle import load_bundle
    from engine.prediction.conversion import Converter

    bundle = load_bundle(args.checkpoint, trust=args.trust)
    for caveat in bundle.card.caveats:
        log.warning("%s", caveat)
    content = Converter(bundle).onnx()
    with atomic_path(args.output) as draft:
        draft.write_bytes(content)
    log.info("Wrote %s (%.1f MB). It gives the checkpoint's results.", args.output, len(content) / 1e6)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
