"""A config and its overrides on the command line, as we name them or as Hydra does."""

import argparse
from pathlib import Path


def parse_with_config(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Add the arguments `config` and `overrides`, and parse."""
    parser.add_argument("config", nargs="?", help="the YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.max_epochs=5")
    hydra = parser.add_argument_group("in place of the file, as Hydra takes it")
    hydra.add_argument("--config-dir", "--config-path", "-cd", "-cp", metavar="FOLDER")
    hydra.add_argument("--config-name", "-cn", metavar="NAME")
    hydra.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.multirun:
        parser.error("--multirun is not supported: loop in the shell, and give each run its own output_dir=...")
    if arguments.config_dir or arguments.config_name:
        arguments.overrides[:0] = filter(None, [arguments.config])
        name = Path(arguments.config_dir or ".", arguments.config_name or "config").expanduser()
        files = [Path(f"{name}{suffix}") for suffix in (".yaml", ".yml", "")]
        arguments.config = str(next(filter(Path.is_file, files), name if name.suffix == ".yaml" else files[0]))
    if arguments.config is None:
        parser.error("the following arguments are required: config")
    return arguments
