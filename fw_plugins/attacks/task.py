"""One call's model, inputs and goal, checked before any long work."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.tensors import batches
from fw_plugins.errors import InputError
from fw_plugins.problem.checks import checked_labels
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.model import Classifier

# The draws that vote on a randomised model's prediction. Odd, so that a majority exists.
VOTES = 41
# Rows searched together, in model batches. The model's batches stay full as rows retire.
POOL_BATCHES = 4


@dataclass(frozen=True)
class Task:
    classifier: Classifier
    domain: Domain
    labels: Tensor
    """The true classes, or the targets."""
    targeted: bool
    batch_size: int

    @classmethod
    def of(
        cls, classifier: Classifier, domain: Domain, y: Any, *, targeted: bool, batch_size: int
    ) -> "Task":
        if y is not None:
            labels = checked_labels(y, len(domain.x), classifier.classes)
        elif targeted:
            raise InputError("A targeted attack needs targets: pass them as the labels.")
        else:
            labels = _predictions(classifier, domain.x, batch_size)
        # A clone, because autograd cannot keep a tensor made in inference mode.
        return cls(classifier, domain, labels.to(classifier.device).clone(), targeted, batch_size)

    @property
    def all_rows(self) -> Tensor:
        return torch.arange(len(self.labels), device=self.labels.device)

    def batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        if self.classifier.sizes and len(rows):
            return tuple(rows.split(self.batch_size))  # so that only the last is padded
        return batches(rows, self.batch_size)

    def logits(self, inputs: Tensor) -> Tensor:
        """For any number of rows, a batch at a time."""
        return torch.cat([self.classifier(part) for part in inputs.split(self.batch_size)])

    def pools(self, rows: Tensor) -> tuple[Tensor, ...]:
        return batches(rows, POOL_BATCHES * self.batch_size)


def votes_needed(classifier: Classifier) -> int:
    return VOTES if classifier.randomised else 1


@torch.no_grad()
def _predictions(classifier: Classifier, x: Tensor, batch_size: int) -> Tensor:
    found = []
    for rows in batches(torch.arange(len(x), device=x.device), batch_size):
        inputs = x[rows].to(classifier.device)
        votes = [classifier(inputs).argmax(1) for _ in range(votes_needed(classifier))]
        found.append(torch.stack(votes).mode(0).values)
    return torch.cat(found)
