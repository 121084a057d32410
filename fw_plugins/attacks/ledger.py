"""The best verified example of every sample so far."""

import torch
from torch import Tensor

from fw_plugins.attacks.task import Task
from fw_plugins.attacks.verifier import Verdict, verify
from fw_plugins.errors import InputError
from fw_plugins.problem.neighbourhood import Neighbourhood


class UndefinedOutputError(InputError):
    pass


class Ledger:
    """Examples are kept beside the caller's inputs, and their scores on the model's device."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.examples = task.domain.x.clone(memory_format=torch.contiguous_format)
        self.fooled = torch.zeros(len(task.labels), device=task.labels.device, dtype=torch.float32)
        self.margin = torch.full_like(self.fooled, -torch.inf)
        self.distance = torch.zeros_like(self.fooled)
        self.prediction = task.labels.clone()

    @property
    def success(self) -> Tensor:
        return self.fooled > 0.5

    def unsettled(self) -> Tensor:
        """The samples on which the model still sometimes resists."""
        return (self.fooled < 1).nonzero()[:, 0]

    def offer(self, samples: Tensor, near: Neighbourhood, point: Tensor) -> Verdict:
        """Verify one point for each of the distinct ``samples``, and keep those that improve."""
        examples = near.inputs(point)
        verdict = verify(self.task, samples, near, examples)
        old_success = self.success[samples]
        better = (verdict.success & ~old_success) | (
            (verdict.success == old_success) & (verdict.margin > self.margin[samples])
        )
        kept = samples[better]
        self.examples[kept.to(self.examples.device)] = examples[better].to(self.examples.device)
        self.fooled[kept] = verdict.fooled[better]
        self.margin[kept] = verdict.margin[better]
        self.distance[kept] = verdict.distance[better]
        self.prediction[kept] = verdict.prediction[better]
        return verdict

    def offer_clean(self) -> None:
        """Score the inputs as they are."""
        for samples in self.task.batches(self.task.all_rows):
            near = self.task.domain.around(samples)
            undefined = self.offer(samples, near, torch.zeros_like(near.clean)).undefined
            if undefined.any():
                raise UndefinedOutputError(
                    f"The model returns NaN or infinity for clean sample "
                    f"{int(samples[undefined][0])}, so it has no prediction to attack. "
                    "Check its weights, its precision and the scale of the inputs."
                )

    def best_point(self, samples: Tensor, near: Neighbourhood) -> Tensor:
        best = self.examples.index_select(0, samples.to(self.examples.device))
        return near.region.pull_inside(near.point(best))
