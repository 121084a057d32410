"""The step budgets that ``AdversarialTrainer(budget=...)`` takes."""

from fw_plugins.training.budgets import AdaptE, AdaptP, Auto, Fixed, Halving

__all__ = ["AdaptE", "AdaptP", "Auto", "Fixed", "Halving"]
