"""The options with which `init` and `prepare` read images and labels. Each sets the dataset's key of its name."""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

SHARED_KEYS = "layer", "where", "class_field", "classes", "ignore_index", "area", "nodata"


def add_data_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("how to read the images and labels")
    add = group.add_argument
    add("--layer", help="the labels' layer, in a file of several")
    add("--where", metavar="SQL", help="which features are labels")
    add("--class-field", metavar="FIELD", help="the attribute that holds the class")
    add("--classes", nargs="+", metavar="VALUE=NAME", help="as in 10=building 99=ignore, or one name for all objects")
    add("--ignore-index", metavar="VALUE", type=number_or_text, help="a label value to leave out")
    add("--area", metavar="FILE", help="the labelled ground: polygons, or `all` (default: the labels' extent)")
    add("--nodata", metavar="VALUE", type=float, help="the images' value for no data")
    return group


def number_or_text(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def classes_from(words: list[str] | None) -> list[str] | dict[Any, str] | None:
    if not words or not any(re.search(r"[={]", word) for word in words):
        return words
    pairs = (word.rpartition("=") for word in words)
    classes = {number_or_text(value): name for value, _, name in pairs if value and name}
    if len(classes) < len(words):
        raise ValueError(f"--classes takes each value once, as VALUE=NAME, not {' '.join(words)}")
    return classes


def require_images_first(paths: Sequence[str]) -> None:
    from imagery import is_vector_file

    # A pattern for zipped scenes passes for vectors, and a GeoPackage may hold imagery.
    if is_vector_file(paths[0]) and not paths[0].lower().endswith(".zip") and not is_vector_file(paths[-1]):
        raise ValueError(f"Give the images first and then their labels, not {paths[0]} and then {paths[-1]}")


@contextmanager
def naming_options(keys: Sequence[str]) -> Iterator[None]:
    """The libraries' messages speak of a config's keys."""
    try:
        yield
    except ValueError as error:
        named = [key for key in keys if re.search(f"`{key}[`:]", str(error))]
        if options := [f"--{key.replace('_', '-')}{' VALUE=NAME ...' * (key == 'classes')}" for key in named]:
            error.add_note(f"This command takes {' and '.join(options)}")
        raise
