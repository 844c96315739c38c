"""From the values in users' labels to class indices, without ever guessing in silence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .class_rasters import IGNORE, NO_LABEL
from .errors import DataError

BACKGROUND, FOREGROUND = "background", "foreground"
MOST_INFERRED = 100  # More values than this suggest a picture, a lossy mask or a column of ids.
_STRAY = 254
_LIGHT_GREYS = range(127, 255)  # Beside these, 255 is as likely to be white as to mean "ignore".

Value = int | float | str
ClassSpec = Mapping[Any, str | None] | Sequence[str]


def as_value(value: Any) -> Value:
    """One spelling for each value: 10, 10.0 and "10" are the same label."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        return str(value).strip()
    return int(number) if number.is_integer() else number if np.isfinite(number) else str(value).strip()


def _class_name(name: object) -> str | None:
    """None for `ignore`. That word and `background` keep their meaning in any letter case."""
    word = "ignore" if name is None else str(name).casefold()
    return None if word == "ignore" else BACKGROUND if word == BACKGROUND else str(name)


def in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def some(items: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


@dataclass(frozen=True)
class Classes:
    """The classes' names, and the index (or IGNORE) of every label value that may occur."""

    names: tuple[str, ...]
    indices: dict[Value, int]

    @classmethod
    def named(cls, spec: ClassSpec) -> "Classes":
        """From {value: name}, where `ignore` is no class, or from the names of the values 0, 1, 2...

        One name alone means that class against the background.
        """
        if isinstance(spec, str):
            spec = [spec]
        if not isinstance(spec, Mapping):
            spec = dict(enumerate(spec, start=len(spec) == 1))
        if any(isinstance(word, bool) for pair in spec.items() for word in pair):
            raise ValueError("classes: YAML takes yes, no, on, off, true and false for booleans. Put them in quotes.")
        given = {as_value(value): _class_name(name) for value, name in spec.items()}
        # In the order of the values, so that reordering a config renumbers nothing.
        names = list(dict.fromkeys(name for value in in_order(given) if (name := given[value]) is not None))
        if not 0 < len(set(names) - {BACKGROUND}) < _STRAY - 1:
            raise ValueError(f"classes must name from 1 to {_STRAY - 2} classes besides the background, not {names}")
        if len(names) == 1:
            given.setdefault(0, BACKGROUND)
        if len(names) == 1 or BACKGROUND in names:
            names = [BACKGROUND, *(name for name in names if name != BACKGROUND)]
        return cls(
            tuple(names), {value: IGNORE if name is None else names.index(name) for value, name in given.items()}
        )

    @classmethod
    def inferred(cls, values: set[Value], source: str) -> "Classes":
        """A class for each value found in the training labels."""
        if len(values) > MOST_INFERRED:
            raise DataError(
                f"{source}: the labels hold {len(values)} different values ({some(in_order(values))}). Masks must be "
                "saved without smoothing or JPEG compression. If these really are classes, list them under `classes`."
            )
        objects = in_order(values - {0})
        if len(objects) > 1:
            return cls.named({value: str(value) for value in values})
        if not objects:
            return cls.named([FOREGROUND])
        return cls.named({objects[0]: objects[0] if isinstance(objects[0], str) else FOREGROUND})

    def including(self, indices: Mapping[Value, int]) -> "Classes":
        """With a meaning for values that have none yet."""
        return replace(self, indices={**indices, **self.indices})

    def numbered_as(self, other: "Classes") -> "Classes":
        """Our values, with the indices that `other` gives to the same names."""
        renumbered = {IGNORE: IGNORE} | {self.names.index(n): i for i, n in enumerate(other.names) if n in self.names}
        if self.binary and other.binary and FOREGROUND in (*self.names, *other.names):
            renumbered |= {0: 0, 1: 1}
        if unknown := [name for index, name in enumerate(self.names) if index not in renumbered]:
            raise DataError(f"The training data has no class {some(unknown)}. Its classes are {some(other.names, 30)}.")
        return Classes(other.names, {value: renumbered[index] for value, index in self.indices.items()})

    @property
    def binary(self) -> bool:
        return len(self.names) == 2

    @property
    def label_values(self) -> list[int]:
        """The lowest value of each class, or the indices where the values can't stand in a class raster."""
        lowest = {self.indices[value]: value for value in reversed(in_order(self.indices))}
        values = [lowest.get(index, 0) for index in range(len(self.names))]
        numbers = [value for value in values if isinstance(value, int)]
        usable = len(set(numbers)) == len(values) and numbers != [0, 255]
        return numbers if usable else list(range(len(values)))

    @cached_property
    def _byte_table(self) -> bytes:
        return bytes(self.indices.get(value, _STRAY) for value in range(256))

    def index(self, values: np.ndarray, source: str) -> np.ndarray:
        """The class indices, as bytes, of a raster's whole numbers."""
        small = values.astype(np.uint8, order="C")
        translated = bytearray(small.data).translate(self._byte_table)  # Several times quicker than NumPy's `take`.
        indices = np.frombuffer(translated, np.uint8).reshape(small.shape)
        if values.dtype == np.uint8 and _STRAY not in translated:
            return indices
        if (others := (small != values) | (indices == _STRAY)).any():
            indices[others] = IGNORE
            others &= values != NO_LABEL
            distinct, places = np.unique(values[others], return_inverse=True)
            indices[others] = self.look_up(distinct.tolist(), source)[places]
        return indices

    def look_up(self, values: Sequence[Value], source: str) -> np.ndarray:
        """The class index of each value. A value with no meaning is an error."""
        if strays := [repr(value) for value in values if value not in self.indices]:
            raise DataError(
                f"{source} holds the label value {some(strays)}, but the classes' values are "
                f"{some([repr(value) for value in in_order(self.indices)], 30)}. List every value under `classes`, "
                f"with a name or `ignore`, as in {{{strays[0]}: ignore}}."
            )
        return np.array([self.indices[value] for value in values], np.uint8)


@dataclass(frozen=True)
class Numbering:
    """What a user said about a dataset's classes. The labels themselves tell the rest.

    The hard case is 255, which is "building" in some masks and "ignore" in others. It is ignored only on evidence:
    there are more than two classes, or a file holds it beside the object's own value. Otherwise it is the object, if
    there is no other, or else an error.
    """

    spec: ClassSpec | None = None
    ignore_index: Value | None = None
    # The training set's classes, without and with what was assumed about 255.
    training: tuple[Classes, Classes] | None = None

    def resolve(self, found: Mapping[str, set[Value]], rasters: bool) -> tuple[Classes, Classes]:
        """The classes, without and with an assumed meaning of 255, given the values found in each label file."""
        ignored = {} if self.ignore_index is None else {as_value(self.ignore_index): IGNORE}
        values = {value for each in found.values() for value in each} - set(ignored)
        objects = values - {0, 255}
        beside = any(255 in each and each & objects for each in found.values())
        if self.spec is not None:
            classes = Classes.named(self.spec)
            classes = classes.numbered_as(self.training[0]) if self.training else classes
        elif self.training:
            classes = self.training[0]
        else:
            classes = Classes.inferred(values - {255} if rasters else values, next(iter(found), "The labels"))
            if rasters and 255 in values and not values.isdisjoint(_LIGHT_GREYS):
                raise DataError(
                    f"{_holding_255(found)} holds 255 among {some(in_order(values - {255}))}. These look like shades "
                    "of grey, so 255 may be a class or ground to ignore. List the values under `classes`, or set "
                    "`ignore_index: 255`. Masks must be saved without smoothing or JPEG compression."
                )
        classes = replace(classes, indices=classes.indices | ignored)
        if not rasters or 255 in classes.indices:
            return classes, classes
        if beside or not classes.binary:
            return classes, classes.including({255: IGNORE})
        ignored_in_training = self.training and self.training[1].indices.get(255) == IGNORE
        if 255 in values and not objects and not isinstance(self.spec, Mapping) and not ignored_in_training:
            return classes, classes.including({255: 1})
        if 255 in values:
            raise DataError(
                f"{_holding_255(found)} holds 255, which may mark objects or ground to ignore. Say which: "
                f"`classes: {{1: {classes.names[1]}, 255: {classes.names[1]}}}` or `ignore_index: 255`."
            )
        return classes, classes


def _holding_255(found: Mapping[str, set[Value]]) -> str:
    return next(name for name, values in found.items() if 255 in values)
