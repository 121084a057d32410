"""Errors that are not faults in the code, and that the command line shows as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


def listing(items: Iterable[object], most: int = 24) -> str:
    """Return the items for a message. A long list keeps both ends: labels often come last."""
    texts = [f"{item!s:.60}" for item in items]
    if len(texts) > most:
        texts[most - 2 : -1] = [f"{len(texts) - most + 1:,} more"]
    return ", ".join(texts)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for a misspelt name, or nothing if none is near."""
    by_lower_case = {other.lower(): other for other in known}
    near = get_close_matches(name.lower(), by_lower_case, cutoff=0.6)
    return f" Did you mean {' or '.join(by_lower_case[other] for other in near)}?" if near else ""


class InputError(ValueError):
    """An argument, the data or the model is unfit. The message names the cause and the remedy."""


class InputTypeError(InputError, TypeError):
    """An argument has the wrong type."""


class NoSamplesError(InputError):
    """The data is empty."""

    def __init__(self) -> None:
        super().__init__("The data holds no samples. Check its path and any filter on it.")


class NoSplitError(InputError):
    """The data lacks the split that was asked for."""


class DivergedError(ArithmeticError):
    """Training has reached a loss or a weight that is NaN or infinite."""

    def __init__(self) -> None:
        super().__init__(
            "Training diverged: the loss or a weight is NaN or infinite. Any checkpoints are "
            "intact. Lower the learning rate, set max_grad_norm, or use bf16 in place of fp16."
        )


class OtherTaskError(InputError):
    """A model that is no classifier was given without its task."""

    def __init__(self, task: str) -> None:
        super().__init__(task)

    def __str__(self) -> str:
        return (
            f"The model does not choose one class. Pass task=tasks.{self.args[0]}(...), or on the "
            "command line, --task."
        )


def first_line(error: BaseException) -> str:
    """Return the beginning of what a library's error says, for a message of ours."""
    return str(error.__cause__ or error).strip().partition("\n")[0][:120]
