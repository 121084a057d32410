"""The SFW paper's decaying learning rates (I) and (II). Its third is torch's ``StepLR``."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fw_plugins.core.checks import require_number
from fw_plugins.errors import InputError


class PowerLR(LambdaLR):
    """A scheduler that gives update ``t``, from 0, the rate ``lr / (t + 1) ** exponent``.

    Step it after each update.

    Args:
        optimizer: The optimizer.
        exponent: Above 0, and at most 1.

    Raises:
        InputError: If the exponent is out of range.
    """

    def __init__(self, optimizer: Optimizer, exponent: float = 0.5) -> None:
        require_number("exponent", exponent)
        if not 0 < exponent <= 1:
            raise InputError(f"exponent must be above 0 and at most 1, not {exponent}. Try 0.5.")
        self.exponent = exponent
        super().__init__(optimizer, lambda update: (update + 1) ** -exponent)
