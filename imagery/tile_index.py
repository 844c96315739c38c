"""The CSV index of a tile dataset, as programs, people and spreadsheets save it."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .classes import as_value
from .errors import DataError

SEPARATORS = ",;\t|"
WEIGHT = "sampler_weight"


def column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


def read_index(
    path: str | Path,
    required: Mapping[str, Sequence[str]],
    optional: Sequence[str] = (),
    root: str | os.PathLike[str] | None = None,
    most_rows: int | None = None,
    texts: Sequence[str] = (),
) -> list[dict[str, str]]:
    """The files that each row names. `required` gives, for each key, the names that its column may have.

    The cells of the keys in `texts` name no file, and are given as they are.
    """
    required = {key: [column_name(name) for name in names] for key, names in required.items()}
    rows = _rows(path, next(iter(required.values())))
    header = [column_name(cell) for cell in next(rows)[1]]
    columns = {key: _find_column(path, header, names) for key, names in required.items()}
    columns |= {name: _find_column(path, header, [name]) for name in optional if name in header}
    folders = start_folders(path, root)
    tiles: list[dict[str, str]] = []
    for line, cells in rows:
        if len(tiles) == most_rows:
            break
        if not any(cells) or [column_name(cell) for cell in cells] == header:  # Joined files repeat their header.
            continue
        if any(cells[len(header) :]):
            raise DataError(f"{path}, line {line}: more cells than columns. Quote cells that hold the separator.")
        given = {key: cells[column] for key, column in columns.items() if column < len(cells) and cells[column]}
        if empty := [header[columns[key]] for key in required if key not in given]:
            raise DataError(f"{path}, line {line}: the column `{empty[0]}` is empty in {cells}.")
        place = f"{path}, line {line}"
        tiles.append({key: cell if key in texts else locate(cell, folders, place) for key, cell in given.items()})
    if not tiles:
        raise DataError(f"{path} lists no tiles.")
    return tiles


def read_weights(path: str | Path, most_rows: int) -> list[float]:
    cells = [row[WEIGHT] for row in read_index(path, {WEIGHT: [WEIGHT]}, most_rows=most_rows, texts=[WEIGHT])]
    for number, weight in enumerate(map(as_value, cells), 1):
        if isinstance(weight, str) or weight < 0:
            raise DataError(f"{path}, tile {number}: `{WEIGHT}` must be a number from 0, such as 2.5, not {weight!r}.")
    return [float(cell) for cell in cells]


def _rows(path: str | Path, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Numbered rows from the header on. The first line with one of these names is it, and tells the separator."""
    try:
        lines = [line.rstrip(" ") for line in Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise DataError(f"{path} can't be read. Save it as 'CSV UTF-8'. ({error})") from None
    start, separator = _find_header(path, lines, names)
    # Strict, or an unclosed quote would swallow the rows after it.
    reader, line = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True), start + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: a quote is unclosed or out of place ({error}).") from None


def _find_header(path: str | Path, lines: list[str], names: Sequence[str]) -> tuple[int, str]:
    for number, line in enumerate(lines[:100]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if len(cells) > 1 and any(column_name(cell) in names for cell in cells):
                return number, separator
    raise DataError(f"{path} has no header with `{names[0]}` beside other columns. It starts with {lines[0][:200]!r}.")


def _find_column(path: str | Path, header: list[str], names: Sequence[str]) -> int:
    for name in names:
        if header.count(name) > 1:
            raise DataError(f"{path} has more than one column `{name}`.")
        if name in header:
            return header.index(name)
    raise DataError(f"{path} has no column `{'` or `'.join(names)}`. Its columns are {', '.join(header)}.")


def start_folders(index: str | os.PathLike[str], root: str | os.PathLike[str] | None) -> list[str]:
    """Where an index's relative paths may start."""
    start = os.path.abspath(os.path.expanduser(index if root is None else root))
    return [os.path.dirname(start), os.getcwd()] if root is None else [start]


def locate(cell: str, folders: list[str], place: str) -> str:
    """The file that a cell means. A missing one is left for the dataset to report, with all other bad files."""
    if "://" in cell or cell.startswith("/vsi"):
        return cell
    name = cell.replace("\\", "/")
    if (name.startswith("/") and os.path.exists(name)) or re.match(r"[A-Za-z]:|//", name):
        return name
    # macOS and Windows spell accents differently. A leading slash may stand for the root folder.
    spellings = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
    paths = [os.path.normpath(f"{folder}/{spelling}") for folder in dict.fromkeys(folders) for spelling in spellings]
    if len(paths) == 1 and not name.startswith("/"):
        return paths[0]
    found = [path for path in paths if os.access(path, os.F_OK)]
    if len(found) > 1 and not os.path.samefile(found[0], found[-1]):
        raise DataError(f"{place}: {cell} could be {found[0]} or {found[-1]}. Set `root_dir`.")
    return found[0] if found else name if name.startswith("/") else paths[0]
