"""Errors that are not faults in the code, and that the command line shows as one line."""

from collections.abc import Iterable


def listing(items: Iterable[object], most: int = 24) -> str:
    """Return the items for a message. A long list keeps both ends: labels often come last."""
    texts = [f"{item!s:.60}" for item in items]
    if len(texts) > most:
        texts[most - 2 : -1] = [f"{len(texts) - most + 1:,} more"]
    return ", ".join(texts)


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
