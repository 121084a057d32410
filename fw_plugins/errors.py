"""Errors that are not faults in the code, and that the command line shows as one line."""


class InputError(ValueError):
    """Its message names the cause and the remedy."""


class InputTypeError(InputError, TypeError):
    pass


class DivergedError(ArithmeticError):
    def __init__(self) -> None:
        super().__init__(
            "Training diverged: the loss or a weight is NaN or infinite. Any checkpoints are "
            "intact. Lower the learning rate, set max_grad_norm, or use bf16 in place of fp16."
        )
