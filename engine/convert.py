"""Print a config of pytorch-segmentation-models-trainer as one of ours: `mansard convert OLD.yaml > new.yaml`."""

import argparse
import io
import sys

from engine.cli import command
from engine.config.peer.command_line import parse_with_config


@command
def main(argv: list[str] | None = None) -> int:
    description = "Print a config of pytorch-segmentation-models-trainer as the same run in Mansard's terms."
    arguments = parse_with_config(argparse.ArgumentParser("mansard convert", description=description), argv)

    from engine.config import Document, converted

    if isinstance(sys.stdout, io.TextIOWrapper):  # What is printed becomes a YAML file, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    print(converted(Document(arguments.config, arguments.overrides)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
