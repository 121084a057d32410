"""The objectives that ``AdversarialTrainer(objective=...)`` takes, besides a function."""

from fw_plugins.training.losses import Trades

__all__ = ["Trades"]
