"""Mistakes in what users pass in, as opposed to faults in the code."""


class InputError(ValueError):
    """Its message names the cause and the remedy."""


class InputTypeError(InputError, TypeError):
    pass
