"""The adversarial trainer, with an ART classifier's preprocessing and loss."""

from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from fw_integrations.art.estimators import as_module, preprocess_for_fit
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import new_seed, seeded
from fw_plugins.tasks import task_of
from fw_plugins.training.attack import TrainingAttack
from fw_plugins.training.objectives import class_shares
from fw_plugins.training.trainer import AdversarialTrainer


class ClassifierTrainer(AdversarialTrainer):
    """A trainer whose attack meets the preprocessing for ``predict``, and its update ``fit``'s."""

    def __init__(self, classifier: PyTorchClassifier, optimizer: Any, **settings: Any) -> None:
        is_plain = settings["objective"] == "ce" and task_of(settings["task"]).has_classes
        loss = classifier.loss if is_plain else None
        super().__init__(classifier.model, optimizer, loss=loss, **settings)
        if self.augment != "none" and not classifier.channels_first:
            raise InputError("augment needs channels first. Omit it, and augment in a generator.")
        self.classifier = classifier

    def predictor(self) -> nn.Module:
        return as_module(self.classifier, self.task)

    def _loss(
        self, attack: TrainingAttack, model: nn.Module, examples: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        if not self.task.has_classes:
            examples, y = preprocess_for_fit(self.classifier, examples, y)
            return super()._loss(attack, model, examples, x, y)
        shares = class_shares(y, attack.model.classes)
        # A random defence, such as mixup, must treat an example and its clean twin alike.
        seed = new_seed() if self.settings.reads_clean else None
        if self.settings.reads_clean:
            with seeded(seed, x.device):
                x = preprocess_for_fit(self.classifier, x, shares.clone())[0]
        with seeded(seed, x.device):
            examples, shares = preprocess_for_fit(self.classifier, examples, shares)
        if self.loss is None:
            return super()._loss(attack, model, examples, x, shares)
        reader, loss = attack.reader_of(model), self.classifier.loss
        with reader.lowered(attack.precision), reader.autocast():
            output: Any = reader.output(examples)
        output = output[-1] if isinstance(output, list) else output
        if isinstance(output, Tensor):
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            if output.shape[1:] in ((), (1,)):  # one score: that of class 1
                return torch.as_tensor(loss(output, shares[:, 1].view_as(output).to(output)))
        return torch.as_tensor(loss(output, self.classifier.reduce_labels(shares)))
