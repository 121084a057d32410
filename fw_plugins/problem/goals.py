"""Goals: what the attacker must achieve, in general and against a classifier.

A goal turns the model's output into K margins. Each is one way to succeed, such as one wrong
class, and is positive where that way has been found. The searches see only these margins.

Logits are ``[B, C]``, or ``[W, B, C]`` for several points of each sample. The goals for other
kinds of model lie beside their tasks, in ``fw_plugins.tasks``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from fw_plugins.problem.side_inputs import SideInputs

LossName = Literal["ce", "margin", "dlr"]
LOSSES = get_args(LossName)


@dataclass(frozen=True)
class Output:
    """The model's answer to a batch, with a row for each sample.

    Attributes:
        logits: What guides a search. They may come from inside the model, before a softmax.
        real: What the model returned. Only this decides a success.
    """

    logits: Tensor
    real: Tensor


@dataclass(frozen=True)
class Goal(ABC):
    """What counts as a successful attack, for each of N samples.

    A goal is a record with a row for each sample. It lies on the host, and the engine copies the
    rows of the running jobs to the device.

    Attributes:
        labels: The right answer for each sample.
        side_inputs: The model's further arguments. They travel here, since they follow their
            samples just as the labels do.
    """

    labels: Tensor
    side_inputs: SideInputs | None = field(default=None, kw_only=True)

    is_joint: ClassVar[bool] = False
    """Success needs several ``conditions`` to be positive at once."""
    has_own_scores: ClassVar[bool] = False
    """``own_score`` differs from the margins, and so is worth a search of its own."""
    is_curved: ClassVar[bool] = False
    """A margin may curve upwards in the output, as a distance does. Its gap is then no bound, and
    it has a second peak on the far side of the sample."""
    has_kink: ClassVar[bool] = False
    """A margin may have a kink at the clean output, where no gradient can forecast it."""

    @property
    @abstractmethod
    def margin_count(self) -> int:
        """K, the number of margins."""

    @abstractmethod
    def margins(self, logits: Tensor) -> Tensor:
        """Return ``[..., B, K]`` margins. Those that are no ``candidates`` are minus infinity."""

    @abstractmethod
    def predict(self, scores: Tensor) -> Tensor:
        """Return the model's answers, from its real output."""

    def blank_predictions(self) -> Tensor:
        """Return a table with room for each sample's prediction."""
        return self.labels.clone()

    def vote(self, predictions: Tensor) -> Tensor:
        """Return the usual one of a randomised model's ``[votes, B, ...]`` predictions."""
        return majority(predictions)

    def met(self, scores: Tensor) -> Tensor:
        """Return where the model's real output is a success."""
        return self.margin(scores) > 0

    def share_right(self, scores: Tensor) -> Tensor:
        """Return the share of each answer that is right: 0 or 1, unless the task is graded."""
        return (self.is_defined(scores) & ~self.met(scores)).float()

    def magnitude(self, logits: Tensor) -> Tensor:
        """Return ``[..., B]`` sizes, in the margins' units, of which rounding moves a share."""
        return logits.amax(-1).abs()

    def blur(self, error: float) -> Tensor:
        """Return by how much each sample's margin may move if its scores move by ``error``."""
        return self.labels.new_full((len(self.labels),), error, dtype=torch.float32)

    def is_defined(self, scores: Tensor) -> Tensor:
        """Return where the model's real output is an answer at all, and not NaN or infinite."""
        return scores.isfinite().all(-1)

    @property
    def candidates(self) -> Tensor:
        """``[N, K]`` flags for the margins that can count."""
        return self.labels.new_ones(len(self.labels), self.margin_count, dtype=torch.bool)

    @property
    def wins_ties(self) -> Tensor:
        """``[N, K]`` flags for the margins that already count at zero."""
        return torch.zeros_like(self.candidates)

    @property
    def is_possible(self) -> Tensor:
        """Flags for the samples on which the goal can be met at all."""
        return self.candidates.any(1)

    @property
    def needed(self) -> int:
        """How many margins must be positive at once."""
        return 1

    @property
    def margin_decides(self) -> bool:
        """Whether the goal is met where a margin passes zero. Otherwise the margins only guide."""
        return True

    def combine(self, margins: Tensor) -> Tensor:
        """Return the one margin that decides success, from all K."""
        return margins.amax(-1)

    def margin(self, logits: Tensor) -> Tensor:
        """Return ``[..., B]`` values that are positive where the goal is met."""
        return self.combine(self.margins(logits))

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        """Return what an attack without a target maximises.

        "ce" is the soft maximum of the margins. For classes, its softplus is the cross-entropy,
        so it has the same direction, but its gradient cannot underflow.
        """
        return self.margins(logits).logsumexp(-1) if name == "ce" else self.margin(logits)

    def training_loss(self, logits: Tensor) -> Tensor:
        """Return the ``[B]`` losses that training lowers. For classes, this is cross-entropy."""
        return torch.nn.functional.softplus(self.margins(logits).logsumexp(-1))

    def conditions(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return ``[B, M]`` values that must all be positive for the ``[B, R]`` targets to win."""
        return self.margins(logits).gather(1, targets)

    def own_score(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the part of a margin that belongs to the target alone, or for -1 to the label."""
        return pick(self.margins(logits), target.clamp_min(0))


@dataclass(frozen=True)
class SeparateMargins(Goal):
    """A goal whose margins concern separate outputs, of which any may be left out.

    Attributes:
        counts: ``[N, K]`` flags for the margins that are under attack.
    """

    counts: Tensor

    @property
    def margin_count(self) -> int:
        return self.counts.shape[1]

    @property
    def candidates(self) -> Tensor:
        return self.counts


@dataclass(frozen=True)
class ClassGoal(Goal):
    """A goal for a classifier. It has a margin for each class, and only their order matters.

    Attributes:
        classes: The number of classes.
    """

    classes: int

    has_own_scores = True

    @property
    def margin_count(self) -> int:
        return self.classes

    @property
    def candidates(self) -> Tensor:
        return self._numbers != self.labels[:, None]

    @property
    def wins_ties(self) -> Tensor:
        """A tie goes to the lower class, as it does in argmax."""
        return self._numbers < self.labels[:, None]

    @property
    def _numbers(self) -> Tensor:
        return torch.arange(self.classes, device=self.labels.device)

    def margins(self, logits: Tensor) -> Tensor:
        """Return how far each class is ahead of the label."""
        return _without(logits - pick(logits, self.labels)[..., None], self.labels, -torch.inf)

    def predict(self, scores: Tensor) -> Tensor:
        return scores.argmax(-1)

    def is_defined(self, scores: Tensor) -> Tensor:
        # The maximum passes NaN on, and allows a class to be masked with minus infinity.
        return scores.amax(-1).abs() < torch.inf

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        if name == "dlr" and self.classes >= 3:
            return self.margin(logits) / _spread(logits, 3)
        return super().loss(name, logits)

    def own_score(self, logits: Tensor, target: Tensor) -> Tensor:
        lowered = -pick(logits, self.labels)
        return lowered.where(target < 0, pick(logits, target.clamp_min(0)))


@dataclass(frozen=True)
class Misclassify(ClassGoal):
    """The prediction must become any class but the label."""

    def met(self, scores: Tensor) -> Tensor:
        return self.predict(scores) != self.labels


@dataclass(frozen=True)
class PredictLabel(ClassGoal):
    """The prediction must become the label: a targeted attack, whose labels are its targets."""

    def met(self, scores: Tensor) -> Tensor:
        return self.predict(scores) == self.labels

    def combine(self, margins: Tensor) -> Tensor:
        return -margins.amax(-1)

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        if name == "ce":
            return -self.margins(logits).logsumexp(-1)
        if name == "dlr" and self.classes >= 4:
            return self.margin(logits) / _spread(logits, 4)
        return self.margin(logits)


@dataclass(frozen=True, kw_only=True)
class ReachClass(ClassGoal):
    """The prediction must change from the label to a chosen class.

    Attributes:
        chosen: The class to reach, for each sample.
    """

    chosen: Tensor

    is_joint = True

    @property
    def candidates(self) -> Tensor:
        return (self._numbers == self.chosen[:, None]) & super().candidates

    def met(self, scores: Tensor) -> Tensor:
        return (self.predict(scores) == self.chosen) & (self.chosen != self.labels)

    def margins(self, logits: Tensor) -> Tensor:
        lead = pick(logits, self.chosen) - _without(logits, self.chosen, -torch.inf).amax(-1)
        return lead[..., None].where(self.candidates, -torch.inf)

    def conditions(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _without(pick(logits, self.chosen)[:, None] - logits, self.chosen, torch.inf)


@dataclass(frozen=True, kw_only=True)
class AvoidRejection(ClassGoal):
    """The prediction must be wrong, and not the class that means "rejected".

    Attributes:
        reject: That class, for each sample.
    """

    reject: Tensor

    is_joint = True

    @property
    def candidates(self) -> Tensor:
        return (self._numbers != self.reject[:, None]) & super().candidates

    def met(self, scores: Tensor) -> Tensor:
        prediction = self.predict(scores)
        return (prediction != self.labels) & (prediction != self.reject)

    def margins(self, logits: Tensor) -> Tensor:
        leads = logits - pick(logits, self.labels).maximum(pick(logits, self.reject))[..., None]
        return _without(_without(leads, self.labels, -torch.inf), self.reject, -torch.inf)

    def conditions(self, logits: Tensor, targets: Tensor) -> Tensor:
        rivals = torch.stack([self.labels, self.reject], 1)
        return logits.gather(1, targets[:, :1]) - logits.gather(1, rivals)


@dataclass(frozen=True, kw_only=True)
class LeaveTop(ClassGoal):
    """The label must drop out of the highest scores.

    Attributes:
        k: How many other classes must outrank it.
    """

    k: int

    is_joint = True

    @property
    def needed(self) -> int:
        return self.k

    def met(self, scores: Tensor) -> Tensor:
        margins = self.margins(scores)
        return ((margins > 0) | ((margins == 0) & self.wins_ties)).sum(-1) >= self.k

    def combine(self, margins: Tensor) -> Tensor:
        return margins.topk(self.k).values[..., -1]

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        top = self.margins(logits).topk(self.k).values
        return -(-top).logsumexp(-1) if name == "ce" else top[..., -1]


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """Return each row's value in its own column."""
    return values.gather(-1, columns.expand(values.shape[:-1])[..., None])[..., 0]


def majority(votes: Tensor) -> Tensor:
    """Return the most frequent of the ``[votes, ...]`` predictions."""
    return votes.gather(0, (votes[:, None] == votes).sum(0).argmax(0, keepdim=True))[0]


def _without(values: Tensor, columns: Tensor, fill: float) -> Tensor:
    return values.scatter(-1, columns.expand(values.shape[:-1])[..., None], fill)


def _spread(logits: Tensor, ranks: int) -> Tensor:
    """Return the divisor that makes a margin the scale-free DLR loss (Croce and Hein, 2020)."""
    top = logits.topk(ranks).values
    return top[..., 0] - top[..., 2:].mean(-1) + 1e-12
