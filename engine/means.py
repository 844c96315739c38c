"""Running means of named values, which stay on their device until they are read."""

from collections.abc import Iterable, Mapping
from typing import Any


class Means:
    def __init__(self) -> None:
        self._totals: dict[str, list[Any]] = {}

    def add(self, values: Mapping[str, Any], weight: float = 1.0) -> None:
        for name, value in values.items():
            if getattr(value, "is_cpu", True):
                value = value.item() if hasattr(value, "item") else float(value)
            else:
                value = value.detach().float()
            self._add_total(name, value * weight, weight)

    def merge(self, totals: Mapping[str, list[float]]) -> None:
        for name, (total, weight) in totals.items():
            self._add_total(name, total, weight)

    def _add_total(self, name: str, total: Any, weight: float) -> None:
        own = self._totals.setdefault(name, [0.0, 0.0])
        own[0] += total
        own[1] += weight

    def pop(self) -> dict[str, list[float]]:
        totals, self._totals = self.state_dict(), {}
        return totals

    def state_dict(self) -> dict[str, list[float]]:
        return {name: [float(total), weight] for name, (total, weight) in self._totals.items()}

    def load_state_dict(self, totals: Mapping[str, list[float]]) -> None:
        self._totals = {name: list(pair) for name, pair in totals.items()}


def average(totals_of_ranks: Iterable[Mapping[str, list[float]]]) -> dict[str, float]:
    merged = Means()
    for totals in totals_of_ranks:
        merged.merge(totals)
    return {name: total / weight for name, (total, weight) in merged.pop().items() if weight}
