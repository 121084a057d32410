"""The best verified example of every sample. Its one writer is the verifier, ``offer``."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.checks import checked_labels
from fw_plugins.core.rows import indices, select
from fw_plugins.errors import InputError
from fw_plugins.models.model import Model, majority
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.goals import Goal


class UndefinedOutputError(InputError):
    pass


@dataclass(frozen=True)
class Problem:
    """Samples under attack: where each may move, and what would be a success."""

    near: FeasibleSet
    goal: Goal

    def __len__(self) -> int:
        return len(self.goal.labels)

    @property
    def samples(self) -> Tensor:
        return torch.arange(len(self), device="cpu")


def goal_of(model: Model, x: Tensor, y: Any, *, targeted: bool) -> Goal:
    """Without ``y``, the model's own predictions serve as labels."""
    if y is not None:
        labels = checked_labels(y, len(x), model.classes)
    elif targeted:
        raise InputError("A targeted attack needs targets: pass them as the labels.")
    else:
        labels = majority(model.verdicts(x.to(model.device))).clamp_min(0)
    # A clone, because autograd cannot keep a tensor made in inference mode.
    return Goal(labels.to(model.device).clone(), targeted)


@dataclass(frozen=True)
class Verifier:
    """The examples lie on the model's device. All else is on the host, as sample numbers are."""

    examples: Tensor
    fooled: Tensor
    """The share of the model's draws that the example fools: 0 or 1 unless it is randomised."""
    margin: Tensor
    """How far the attacker's class leads."""
    distance: Tensor
    prediction: Tensor
    undefined: Tensor
    """The model answered some offer with NaN or infinity."""

    @classmethod
    def empty(cls, problem: Problem) -> "Verifier":
        space, zeros = (
            problem.near.space,
            torch.zeros(len(problem), dtype=torch.float32, device="cpu"),
        )
        examples = problem.near.clean.to(space.dtype, copy=True).view(-1, *space.shape)
        labels = problem.goal.labels.to("cpu", copy=True)
        return cls(examples, zeros, zeros - torch.inf, zeros.clone(), labels, zeros.bool())

    @property
    def success(self) -> Tensor:
        return self.fooled > 0.5

    def points(self, problem: Problem, samples: Tensor) -> Tensor:
        """``problem`` holds the rows of ``samples`` alone."""
        return problem.near.region.pull_inside(problem.near.point(select(self.examples, samples)))

    def verify(self, model: Model, problem: Problem, samples: Tensor, points: Tensor) -> Tensor:
        """Check a point for each of the distinct ``samples``. Returns which of them were kept.

        The norm, the bounds and the mask must hold, and the unchanged model decides afresh.
        """
        if len(samples) == 0:
            return samples.bool()
        part = problem if torch.equal(samples, problem.samples) else select(problem, samples)
        near, goal = part.near, part.goal
        examples = near.inputs(points, exact=True)
        verdicts = model.verdicts(examples)
        votes = torch.stack([verdict.prediction for verdict in verdicts])
        undefined = (votes < 0).any(0)
        valid = near.admits(examples) & ~undefined
        fooled = (
            goal.met(votes, torch.stack([v.real for v in verdicts])).float().mean(0) * valid
        ).cpu()
        margin = goal.margin(torch.stack([verdict.logits for verdict in verdicts])).mean(0)
        margin = margin.float().where(valid, -torch.inf).cpu()

        now, before = fooled > 0.5, self.success[samples]
        is_first = self.margin[samples].isneginf() & valid.cpu()
        better = (now & ~before) | ((now == before) & ((margin > self.margin[samples]) | is_first))
        rows, kept = indices(better), samples[better]
        self.examples.index_copy_(0, kept.to(examples.device), select(examples, rows))
        self.fooled[kept], self.margin[kept] = fooled[rows], margin[rows]
        self.distance[kept] = near.region.norm(near.point(examples))[:, 0].float().cpu()[rows]
        self.prediction[kept] = majority(verdicts).cpu()[rows]
        self.undefined[samples] |= undefined.cpu()
        return better

    def start_over(self, model: Model, problem: Problem) -> None:
        """Under another norm or goal, the closest calls so far say nothing. The examples stay."""
        samples = indices(~self.success)
        self.margin[samples] = -torch.inf
        self.examples[samples] = select(Verifier.empty(problem).examples, samples)
        self.verify(model, problem, samples, select(torch.zeros_like(problem.near.clean), samples))

    def verify_clean(self, model: Model, problem: Problem) -> None:
        self.verify(model, problem, problem.samples, torch.zeros_like(problem.near.clean))
        if self.undefined.any():
            raise UndefinedOutputError(
                f"The model returns NaN or infinity for clean sample "
                f"{int(indices(self.undefined)[0])}, so it has no prediction to attack. "
                "Check its weights, its precision and the scale of the inputs."
            )
