"""What ``AdversarialTrainer(callbacks=[...])`` takes."""

from fw_plugins.training.callbacks import Batch, Callback, EarlyStopping, TensorBoard

__all__ = ["Batch", "Callback", "EarlyStopping", "TensorBoard"]
