"""Messages for users' mistakes."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A mistake in a config or on the command line."""


class DivergedError(RuntimeError):
    """Training keeps giving inf or NaN."""


def suggestion(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(str(word), [str(choice) for choice in choices], n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def diverged(culprit: str) -> DivergedError:
    return DivergedError(
        f"Training has diverged: inf or NaN in {culprit}. Lower the learning rate, set trainer.gradient_clip_val, "
        "or use precision bf16 or 32. The saved checkpoints are sound."
    )
