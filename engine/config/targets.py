"""Building the objects that `_target_` blocks name."""

import difflib
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from engine.config import yaml_file
from engine.errors import ConfigError, suggestion

RESERVED = "_target_", "_args_", "_partial_"

# Or importing albumentations asks PyPI for its newest version.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


def locate(name: str, where: str) -> Any:
    """Import what a dotted name stands for."""
    parts = name.strip().split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{where}._target_: {name!r} is not of the form module.Name.")
    found: Any = None
    for length, part in enumerate(parts, 1):
        path = ".".join(parts[:length])
        try:
            found = getattr(found, part) if length > 1 and hasattr(found, part) else importlib.import_module(path)
        except ModuleNotFoundError as error:
            if error.name != path:
                raise ConfigError(f"{where}._target_: {name} needs {error.name}, which is not installed.") from error
            raise ConfigError(f"{where}._target_: there is no {name}.{_why_missing(parts[:length], found)}") from None
    return found


def _why_missing(parts: list[str], parent: Any) -> str:
    if parts == ["albumentations"]:
        return " It needs albumentations, which is an extra: pip install 'albumentations>=2.0.8'"
    if len(parts) == 1:
        usual = "callbacks", "imagery", "losses", "models", "torch", "torchmetrics", "segmentation_models_pytorch"
        return f" No module {parts[0]} is installed, in the working folder or beside the config." + suggestion(
            parts[0], (*usual, "kornia", "timm", "torchvision")
        )
    loaded = getattr(sys.modules[parts[0]], "__file__", None) or "Python"
    for folder in sys.path:
        for other in Path(folder, f"{parts[0]}.py"), Path(folder, parts[0], f"{parts[1]}.py"):
            if other.is_file() and Path(loaded).parent not in other.resolve().parents:
                return f" Your {other} clashes with the package {parts[0]} in {Path(loaded).parent}: rename it."
    return suggestion(parts[-1], (name for name in dir(parent) if not name.startswith("_")))


def parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    own_init = inspect.isclass(target) and inspect.isfunction(target.__init__)
    # torchmetrics picks a class in __new__, and never runs the __init__ that it inherits.
    if own_init and not ("__new__" in vars(target) and "__init__" not in vars(target)):
        return dict(list(inspect.signature(target.__init__).parameters.items())[1:])
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def blocks_in(node: Any, where: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Every block with a `_target_`, outermost first."""
    if isinstance(node, dict) and "_target_" in node:
        yield node, where
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from blocks_in(child, f"{where}.{key}" if where else str(key))


def check(node: Any, where: str) -> None:
    """Find wrong targets and arguments without building anything."""
    for block, at in blocks_in(node, where):
        target = locate(str(block["_target_"]), at)
        if not callable(target):
            raise ConfigError(f"{at}._target_: {block['_target_']} is not a class or a function.")
        parameters = parameters_of(target).values()
        names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        # A decorated constructor may take more than it declares, as transformers' configs do.
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters) or hasattr(target.__init__, "__wrapped__")
        takes_any &= not _swallows_arguments(block, target)
        respelt = ["weight"] if block.get("weight") == "auto" else []  # Into the loss's own name for class weights.
        for key in block.keys() - {*names, *RESERVED, *respelt}:
            if not takes_any or difflib.get_close_matches(str(key), names, cutoff=0.86):
                hint = suggestion(key, names) or f" It takes: {', '.join(names) or 'none'}."
                raise ConfigError(f"{at}.{key}: {block['_target_']} has no such argument.{hint}")


def _swallows_arguments(block: dict[str, Any], target: Any) -> bool:
    """smp hands unknown arguments to a timm encoder, which checks them, and drops them for any other."""
    from_smp = getattr(target, "__module__", "").startswith("segmentation_models_pytorch.decoders")
    return from_smp and not str(block.get("encoder_name", "")).startswith("tu-")


def prepare(block: Mapping[str, Any], where: str, **defaults: Any) -> "partial[Any]":
    """The target with its arguments built, not yet called. Each of the `defaults` is passed if the target takes it."""
    target = locate(block["_target_"], where)
    known = parameters_of(target)
    given = {key: build(value, f"{where}.{key}") for key, value in block.items() if key not in RESERVED}
    given = {key: _as_declared(value, known.get(key), f"{where}.{key}") for key, value in given.items()}
    if block["_target_"].startswith("kornia.") or "betas" in given:  # These insist on tuples.
        given = {key: _tuples(value) for key, value in given.items()}
    arguments = {key: value for key, value in defaults.items() if key in known} | given
    return partial(target, *build(block.get("_args_", []), f"{where}._args_"), **arguments)


def build(node: Any, where: str, **defaults: Any) -> Any:
    if isinstance(node, list):
        return [build(item, f"{where}.{index}", **defaults) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {key: build(value, f"{where}.{key}") for key, value in node.items()}
    make: Callable[[], Any] = prepare(node, where, **defaults)
    if node.get("_partial_"):
        return make
    with blaming(f"{where} ({node['_target_']})"):
        return make()


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Report what goes wrong inside as a mistake in this part of the config."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        plain = isinstance(error, ValueError | OSError)
        last = traceback.extract_tb(error.__traceback__)[-1]
        origin = "" if plain or last.filename == __file__ else f" ({Path(last.filename).name}, line {last.lineno})"
        raise ConfigError(f"{where}: {'' if plain else type(error).__name__ + ': '}{error}{origin}") from error


def _as_declared(value: Any, parameter: inspect.Parameter | None, where: str) -> Any:
    """Text where only a number or a boolean will do, as quotes and `${oc.env:...}` give, is read as one."""
    if parameter is None or not isinstance(value, str) or value == parameter.default:
        return value
    declared = set(re.findall(r"\w+", str(parameter.annotation))) - {"class", "typing", "Optional", "Union", "None"}
    if not declared or not declared <= {"int", "float", "bool"}:
        return value
    parsed = yaml_file.parse(value, where)
    if not isinstance(parsed, int | float):
        raise ConfigError(
            f"{where}: it should be {'true or false' if declared == {'bool'} else 'a number'}, not {value!r}."
        )
    return parsed


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
