"""Starting a network from weights that fit it only in part."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

log = logging.getLogger(__name__)

LEAST_SHARE = 0.1  # Of the model's values. Below it, the weights belong to another network.


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    reshaped: list[str]  # Given with another shape, as the head for other classes is, and so left fresh.
    missing: list[str]  # Not given, and so left fresh.
    unused: list[str]  # Given, but with no place in the model.

    def __str__(self) -> str:
        parts = [f"Loaded {len(self.loaded)} of {len(self.loaded) + len(self.reshaped) + len(self.missing)} tensors"]
        rest = {"of another shape": self.reshaped, "not given": self.missing, "given but not used": self.unused}
        parts += [f"{len(names)} {what} (such as {names[0]})" for what, names in rest.items() if names]
        return "; ".join(parts)


def load_matching_weights(model: nn.Module, state_dict: Mapping[str, Any]) -> LoadReport:
    """Load every tensor whose name and shape fit, whatever prefix either side's names carry."""
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    given = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
    sources = _sources(own, given)
    fitting = {name: given[source] for name, source in sources.items() if given[source].shape == own[name].shape}
    used = set(sources.values())
    report = LoadReport(
        loaded=list(fitting),
        reshaped=[name for name in sources if name not in fitting],
        missing=[name for name in own if name not in sources],
        unused=[name for name in given if name not in used],
    )
    if _size(fitting) < LEAST_SHARE * _size(own) or not fitting:
        raise ValueError(f"The starting weights don't fit this {type(model).__name__}. {report}.")
    model.load_state_dict(fitting, strict=False)
    log.info("%s", report)
    return report


def _size(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())


def _sources(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, str]:
    """The given name for each of the model's, under the one exchange of prefixes that fits the most values."""
    prefixes = defaultdict(list)
    for name, tensor in given.items():
        for prefix, rest in _splits(name):
            prefixes[rest, tensor.shape].append(prefix)
    votes: Counter[tuple[str, str]] = Counter({("", ""): 0})
    for name, tensor in own.items():
        for prefix, rest in _splits(name):
            for given_prefix in prefixes.get((rest, tensor.shape), ()):
                votes[prefix, given_prefix] += tensor.numel()
    ours, theirs = max(votes, key=lambda pair: (votes[pair], -len(pair[0])))
    by_rest = {_plain(name).removeprefix(theirs): name for name in given if _plain(name).startswith(theirs)}
    rests = {name: _plain(name).removeprefix(ours) for name in own if _plain(name).startswith(ours)}
    return {name: by_rest[rest] for name, rest in rests.items() if rest in by_rest}


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile adds this at any depth.


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a prefix and a rest that still names a layer, not only `weight`."""
    parts = _plain(name).split(".")
    for count in range(max(len(parts) - 1, 1)):
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])
