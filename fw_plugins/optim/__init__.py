"""Training weights inside a norm ball, after the SFW paper's Algorithms 2 and 3."""

from fw_plugins.optim.schedules import GrowingBatchSampler, PowerLR
from fw_plugins.optim.sfw import SFW, move_inside

__all__ = ["SFW", "GrowingBatchSampler", "PowerLR", "move_inside"]
