"""The SFW paper's schedules: its decaying learning rates (I) and (II), and its growing batches.

Its third learning rate is torch's own ``StepLR``.
"""

from collections.abc import Iterable, Iterator, Mapping

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import BatchSampler, Sampler

from fw_plugins.core.checks import require_count, require_flag, require_number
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


class GrowingBatchSampler(BatchSampler):
    """A batch sampler whose batches grow from epoch to epoch.

    Each complete pass counts as an epoch. To resume, call ``set_epoch`` or ``load_state_dict``.

    Args:
        sampler: The source of the samples' indices.
        batch_size: The first size.
        factor: What the size is multiplied by: at least 1.
        every: The number of epochs between two changes.
        max_batch_size: The size at which growth ends.
        drop_last: Leave out a last batch that is not full.

    Raises:
        InputError: If a setting is out of range.
    """

    def __init__(
        self,
        sampler: Sampler[int] | Iterable[int],
        batch_size: int,
        factor: float,
        every: int,
        *,
        max_batch_size: int = 2**31,
        drop_last: bool = False,
    ) -> None:
        require_count("batch_size", batch_size)
        require_number("factor", factor, 1)
        require_count("every", every)
        require_count("max_batch_size", max_batch_size, batch_size)
        require_flag("drop_last", drop_last)
        super().__init__(sampler, int(batch_size), bool(drop_last))
        self.first_size, self.max_batch_size = batch_size, max_batch_size
        self.factor, self.every, self.epoch = factor, every, 0

    def set_epoch(self, epoch: int) -> None:
        size = float(self.first_size)
        for _ in range(epoch // self.every):
            size = min(size * self.factor, self.max_batch_size)
        self.epoch, self.batch_size = epoch, round(size)

    def __iter__(self) -> Iterator[list[int]]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        yield from super().__iter__()
        self.set_epoch(self.epoch + 1)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.set_epoch(state["epoch"])
