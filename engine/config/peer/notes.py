"""What a translation tells the user."""

import logging
from dataclasses import dataclass, field
from typing import Any

from engine.errors import ConfigError

PACKAGE = "pytorch_segmentation_models_trainer."
log = logging.getLogger(__name__)


@dataclass
class Notes:
    translations: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def translated(self, name: str) -> None:
        """A key or a class that now has our name. They are listed on one line."""
        self.translations.append(name)

    def differs(self, sentence: str) -> None:
        """Where the result is not the peer's, on purpose."""
        self.differences.append(sentence)

    def ignored(self, key: str) -> None:
        """A key that has no effect on the result. They are listed on one line."""
        self.unused.append(key)

    def lines(self) -> list[str]:
        lists = {"Translated": self.translations, "Not used": self.unused}
        lines = [f"{title}: {', '.join(dict.fromkeys(names))}." for title, names in lists.items() if names]
        return lines + [f"Differs on purpose: {sentence}" for sentence in dict.fromkeys(self.differences)]

    def log(self) -> None:
        for line in self.lines():
            log.info("%s", line)


def peer_class(block: Any) -> str | None:
    """The class name, if the block's target is one of the peer's. Its modules have moved, so they don't count."""
    target = str(block.get("_target_", "")).strip() if isinstance(block, dict) else ""
    return target.rpartition(".")[2] if target.startswith(PACKAGE) else None


def unsupported(where: str, target: str, nearest: str) -> ConfigError:
    return ConfigError(f"{where}: {target} is not supported. The nearest that we have is {nearest}.")
