"""Errors that are not faults in the code, and that the command line shows as one line."""


class InputError(ValueError):
    """An argument, the data or the model is unfit. The message names the cause and the remedy."""


class InputTypeError(InputError, TypeError):
    """An argument has the wrong type."""


class NoSamplesError(InputError):
    """The data is empty."""

    def __init__(self) -> None:
        super().__init__("The data holds no samples. Check its path and any filter on it.")


class DivergedError(ArithmeticError):
    """Training has reached a loss or a weight that is NaN or infinite."""

    def __init__(self) -> None:
        super().__init__(
            "Training diverged: the loss or a weight is NaN or infinite. Any checkpoints are "
            "intact. Lower the learning rate, set max_grad_norm, or use bf16 in place of fp16."
        )
