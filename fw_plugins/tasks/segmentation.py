"""Semantic segmentation: the model chooses a class for each pixel.

The readout reduces the scores to one lead for each pixel as soon as the model has given them, a few
images at a time. So nothing that a search or the verifier keeps grows with the number of classes.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad, softplus
from torch.utils.checkpoint import checkpoint

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.rows import concatenate
from fw_plugins.errors import InputError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import (
    Outputs,
    Readout,
    ScoreKind,
    is_by_sample,
    keys_where,
    log_probabilities,
    only_key,
    parts_of,
)
from fw_plugins.problem.goals import Goal, LossName, Output
from fw_plugins.problem.objectives import Aimed, Objective
from fw_plugins.tasks.base import (
    Answers,
    Metrics,
    Names,
    SampleColumns,
    Task,
    WorstCaseObjectives,
    refuse_first,
)

# Masks are kept in this type, with this value for a pixel that has no label.
MASK_TYPE, UNLABELLED = torch.int16, -1
# The scores are enlarged to the mask's size in groups of images that hold about so many values.
VALUES_AT_ONCE = 2**22
# The width of the soft count of wrong pixels, as a share of what a right pixel lacks on average.
WIDE, NARROW = 0.3, 0.005
# With more classes than this, trying each one in turn is not worth its passes.
MOST_IN_TURN = 32
INTERPOLATIONS = {1: "linear", 2: "bilinear", 3: "trilinear"}


@dataclass(frozen=True)
class MislabelPixels(Goal):
    """As many labelled pixels as possible must become wrong. It is met once all of them are.

    Its logits are ``[B, P]`` leads of a wrong class over the label, which are positive exactly at
    the wrong pixels. Its real output is each pixel's class. The one margin is about minus the
    share of the pixels that are right.

    Attributes:
        classes: The number of classes.
        rival: The class whose lead is taken at the right pixels, or -1 for each one's strongest.
        is_soft: The leads are those of all wrong classes together, as in the cross-entropy.
    """

    classes: int
    rival: Tensor
    is_soft: bool = False

    @property
    def margin_count(self) -> int:
        return 1

    @property
    def _is_labelled(self) -> Tensor:
        return self.labels.flatten(1) != UNLABELLED

    @property
    def candidates(self) -> Tensor:
        return self._is_labelled.any(1, keepdim=True)

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of ``[..., B, P]`` values over the labelled pixels."""
        is_labelled = self._is_labelled
        return values.where(is_labelled, 0).sum(-1) / is_labelled.sum(-1).clamp_min(1)

    def margins(self, logits: Tensor) -> Tensor:
        return self.soft_count(logits, WIDE)[..., None]

    def soft_count(self, leads: Tensor, width: Tensor | float) -> Tensor:
        """Return the margin, with the gradient of a smooth count of the wrong pixels.

        That count spends nothing on the pixels that are safely wrong or out of reach. Its width
        follows what the right pixels lack, so the scale of the logits does not matter.
        """
        is_labelled = self._is_labelled
        is_right = (leads <= 0) & is_labelled
        right, pixels = is_right.sum(-1), is_labelled.sum(-1).clamp_min(1)
        lacking = -leads.detach().nan_to_num(0, 0, 0).where(is_right, 0).sum(-1)
        scale = (width * lacking / right.clamp_min(1)).clamp_min(1e-12)[..., None]
        smooth = self.mean((leads / scale).sigmoid())
        # Less than one pixel's worth of the smooth count decides between equal counts.
        value = ((0.25 + smooth / 2 - right) / pixels).where(is_labelled.any(-1), -torch.inf)
        return value.detach() + (smooth - smooth.detach())

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        return self.soft_count(logits, WIDE if name == "ce" else math.sqrt(WIDE * NARROW))

    def training_loss(self, logits: Tensor) -> Tensor:
        """Return the cross-entropy, averaged over the labelled pixels."""
        return self.mean(softplus(logits))

    def predict(self, scores: Tensor) -> Tensor:
        classes = scores.nan_to_num(UNLABELLED).to(MASK_TYPE)
        return classes.reshape(*scores.shape[:-1], *self.labels.shape[1:])

    def vote(self, predictions: Tensor) -> Tensor:
        return predictions.mode(0).values

    def met(self, scores: Tensor) -> Tensor:
        return (self.share_right(scores) == 0) & self.candidates[:, 0]

    def share_right(self, scores: Tensor) -> Tensor:
        return self.mean((scores == self.labels.flatten(1)).float())

    def magnitude(self, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits[..., 0])

    def blur(self, error: float) -> Tensor:
        """The margin is a count, which a few pixels at the boundary hardly move."""
        return super().blur(0.0)


@dataclass(frozen=True)
class _NarrowingCount(Objective):
    """The smooth count of wrong pixels, whose width falls over a job's steps."""

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        assert isinstance(jobs.goal, MislabelPixels)
        count = jobs.goal.soft_count(logits, WIDE * (NARROW / WIDE) ** (jobs.step / jobs.steps))
        return count - count.detach()  # a small gap beside the count is no reason to stop


@dataclass(frozen=True)
class _CheapestFirst(Objective):
    """The logarithm of what each right pixel lacks, which puts a shared budget on the cheapest.

    A narrow count would lose sight of all but the nearest pixels. A wrong pixel's term levels off
    within the width, so that it is given just enough to stay wrong.
    """

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        assert isinstance(jobs.goal, MislabelPixels)
        leads = logits.nan_to_num(0, 0, 0)
        lacking = jobs.goal.mean(-leads.detach().clamp_max(0)).clamp_min(1e-12)
        width = lacking * WIDE * (NARROW / WIDE) ** (jobs.step / jobs.steps)
        leads = leads / width[:, None]
        total = jobs.goal.mean(-(-leads.clamp_max(0)).log1p() - (-leads.clamp_min(0)).exp())
        return total - total.detach()


@dataclass(frozen=True)
class _EachClassInTurn(Objective):
    """The mean lead, with the next class as the rival in each step.

    A pixel's strongest rival need not be the one that it can be given. Where each pixel depends on
    inputs of its own, full steps on this objective find the one that can.
    """

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        assert isinstance(jobs.goal, MislabelPixels)
        lead = jobs.goal.mean(logits.nan_to_num(0, 0, 0))
        return lead - lead.detach()

    def advance(self, jobs: Aimed, logits: Tensor, step_size: Tensor, gap: Tensor) -> None:
        assert isinstance(jobs.goal, MislabelPixels)
        jobs.goal.rival.copy_(jobs.step % jobs.goal.classes)


@dataclass(frozen=True)
class PixelScores(Readout):
    """Class scores for each pixel, at the mask's resolution or at another.

    Attributes:
        axes: The number of a mask's axes. Scores with no further axis are those of class 1 of two.
    """

    axes: int

    needs_goal = True

    def find(self, outputs: Outputs, device: torch.device) -> Hashable:
        def fits(part: Any, count: int) -> bool:
            return is_by_sample(part, count) and part.ndim - self.axes in (1, 2)

        keys = keys_where(outputs, fits)
        if self.axes == 1:  # one score for each point could as well be one for each class
            keys = [key for key in keys if parts_of(outputs[max(outputs)])[key].ndim == 3]
        advice = (
            "Wrap the model so that it returns one float tensor of shape (samples, classes, "
            "height, width)."
        )
        # torchvision's models return the main head's scores as "out", and another's as "aux".
        return only_key(["out"] if "out" in keys else keys, outputs, "the pixels' scores", advice)

    def _with_channels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if len(shape) > self.axes else (1, *shape)

    def count(self, shape: tuple[int, ...]) -> int:
        return max(self._with_channels(shape)[0], 2)

    def size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the resolution of scores of this shape."""
        return shape[-self.axes :]

    def may_be_sigmoids(self, shape: tuple[int, ...]) -> bool:
        return self._with_channels(shape)[0] == 1

    def finish(
        self, output: Output, shape: tuple[int, ...], reading: ScoreKind, goal: Goal | None
    ) -> Output:
        if goal is None:
            return output
        assert isinstance(goal, MislabelPixels)
        logits, real = (
            part.unflatten(1, self._with_channels(shape)) for part in (output.logits, output.real)
        )
        size = max(VALUES_AT_ONCE // (goal.classes * goal.labels[0].numel()), 1)
        if size >= len(logits):
            return _leads(logits, real, reading, goal, slice(len(logits)))
        # The backward pass enlarges each group's scores again, so that none are kept meanwhile.
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        slices = (slice(first, first + size) for first in range(0, len(logits), size))
        groups = zip(logits.split(size), real.split(size), slices, strict=True)
        return concatenate(
            [
                checkpoint(
                    _leads,
                    own,
                    seen,
                    reading,
                    goal,
                    rows,
                    **options,
                )
                for own, seen, rows in groups
            ]
        )


def _leads(
    logits: Tensor, real: Tensor, reading: ScoreKind, goal: MislabelPixels, rows: slice
) -> Output:
    """Return each pixel's lead and class, from the ``[B, C, ...]`` scores of some of the rows."""
    size, labels = goal.labels.shape[1:], goal.labels[rows].flatten(1)[:, None].long()
    labels = labels.clamp(0, goal.classes - 1)
    decided = scores = _at_size(logits, size, 0.0)
    if reading != "values":
        decided = _at_size(real.to(logits.dtype), size, 0.5)
    top, classes = decided.detach().max(1)
    if reading == "values" and logits.shape[1] > 1:
        scores = _as_logits(scores)

    own, others = scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -torch.inf)
    predictions = classes.float().where(top.isfinite(), torch.nan)
    if goal.is_soft:
        return Output(others.logsumexp(1) - own, predictions)
    is_wrong, strongest = classes != labels[:, 0], others.detach().max(1).indices
    rival = goal.rival[rows, None]
    rival = strongest.where(is_wrong | (rival < 0) | (rival == labels[:, 0]), rival)
    leads = others.gather(1, rival[:, None])[:, 0] - own
    # The real output decides ties and roundings, and the sign of the lead must say the same.
    least = torch.finfo(leads.dtype).tiny
    exact = leads.clamp_min(least).where(is_wrong, leads.clamp_max(0)).detach()
    return Output(exact + (leads - leads.detach()).nan_to_num(0, 0, 0), predictions)


def _at_size(scores: Tensor, size: torch.Size, threshold: float) -> Tensor:
    """Return ``[B, C, P]`` scores at the mask's size. A single one gets a class 0 to beat."""
    if scores.shape[2:] != size:
        scores = interpolate(scores, size, mode=INTERPOLATIONS[len(size)], align_corners=False)
    scores = scores.flatten(2)
    return pad(scores, (0, 0, 1, 0), value=threshold) if scores.shape[1] == 1 else scores


def _as_logits(scores: Tensor) -> Tensor:
    """Return the logarithms in the images whose scores are probabilities, which saturate."""
    values = scores.detach()
    are_shares = (values.amin(1) >= 0) & ((values.sum(1) - 1).abs() < 0.01)
    return log_probabilities(scores).where(are_shares.all(1)[:, None, None], scores)


@dataclass(frozen=True, eq=False)
class Segmentation(Task):
    """Each labelled pixel is right or wrong, and the accuracies are shares of all those pixels.

    The model returns ``[B, C, H, W]`` scores, or one score for each pixel for two classes. They may
    lie in torchvision's or transformers' kind of output, and are resized bilinearly if their
    resolution is not the mask's. ``y`` holds ``[N, H, W]`` class indices.

    All figures are those of one verified example for each image, which has the fewest right pixels
    found. The metrics are ``clean_mean_iou`` and ``robust_mean_iou``, and the lists
    ``clean_class_iou`` and ``robust_class_iou``.

    Args:
        ignore_index: The value that marks a pixel without a label, such as 255.

    Raises:
        InputError: If ``ignore_index`` is no whole number.
    """

    ignore_index: int | None = None

    name = "segmentation"
    label_kind = "mask"
    is_graded = True
    unbroken_status = "partly right"
    left_out = "with no labelled pixel"
    none_counted = "No pixel has a label. Check the masks and ignore_index."

    def __post_init__(self) -> None:
        if self.ignore_index is None:
            return
        if isinstance(self.ignore_index, bool) or not isinstance(self.ignore_index, Integral):
            raise InputError(
                f"ignore_index must be a whole number or None, but is {self.ignore_index!r:.60}."
            )
        self._set("ignore_index", int(self.ignore_index))

    def readout(self, y: Any) -> Readout:
        axes = 2 if y is None else _masks(as_tensor("y", y)).ndim - 1
        if axes not in INTERPOLATIONS:
            raise InputError(
                f"The labels have shape {tuple(y.shape)}, but segmentation needs a mask of class "
                "indices for each image: (samples, height, width)."
            )
        return PixelScores(axes)

    def _check_labels(self, y: Tensor, model: Model) -> None:
        assert isinstance(model.readout, PixelScores)
        masks, size = _masks(y), model.readout.size(model.traits.shape)
        if len(size) > 1 and model.traits.shape == masks.shape[1:] and _is_one_hot(masks):
            raise InputError("The masks are one-hot. Pass class indices: masks.argmax(1).")
        # Scores may be coarser than the mask, by the same factor along each axis but for rounding.
        axes = list(zip(masks.shape[1:], size, strict=False))
        least = max((whole / (part + 1) for whole, part in axes), default=0)
        is_alike = all(least * (part - 1) <= whole for whole, part in axes)
        if masks.ndim - 1 != len(size) or not is_alike:
            raise InputError(
                f"The masks have shape {tuple(y.shape)}, which does not fit the model's scores of "
                f"shape {(len(y), *model.traits.shape)}. Pass (samples, height, width) class "
                "indices, for the same part of the image."
            )
        values = masks if masks.is_floating_point() else masks.long()
        is_unknown = (values < 0) | (values >= model.classes) | (values % 1 != 0)
        if self.ignore_index is not None:
            is_unknown &= values != self.ignore_index
        complaint = (
            f"is none of the model's classes, 0 to {model.classes - 1}. If it marks pixels without "
            "a label, pass it as ignore_index. Otherwise map the masks to the model's classes"
        )
        refuse_first(is_unknown, masks, complaint)

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        masks = _masks(y).int()
        if self.ignore_index is not None:
            masks = masks.masked_fill(masks == self.ignore_index, UNLABELLED)
        return masks.to(MASK_TYPE)

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        assert isinstance(model.readout, PixelScores)
        size = model.readout.size(model.traits.shape)
        blank = self.goal(torch.zeros(len(x), *size, dtype=MASK_TYPE, device="cpu"), model)
        return blank.vote(blank.predict(model.verdicts(x, blank).real.cpu()))

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> MislabelPixels:
        strongest = labels.new_full((len(labels),), -1, dtype=torch.long)
        return MislabelPixels(labels, model.classes, strongest)

    def training_goal(self, labels: Tensor, model: Model) -> Goal:
        return replace(self.goal(labels, model), is_soft=True)

    def worst_case_objectives(self, model: Model) -> WorstCaseObjectives:
        """The gradient of a narrow count changes from step to step, and so needs more momentum."""
        jumps = _EachClassInTurn() if 2 < model.classes <= MOST_IN_TURN else None
        return WorstCaseObjectives(
            _NarrowingCount(), jumps, model.classes + 2, 0.5, _CheapestFirst()
        )

    def grades(self, labels: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        is_labelled = labels.flatten(1) != UNLABELLED
        return ((labels == predictions).flatten(1) & is_labelled).sum(1), is_labelled.sum(1)

    def tally(
        self, answers: Answers, is_right: Tensor, predictions: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.grades(answers.labels, predictions)

    def parts_with_labels(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """Only the classes that occur matter, and listing those is far cheaper."""
        is_labelled = answers.labels != UNLABELLED
        return answers.labels[is_labelled].unique(), answers.clean[is_labelled].unique()

    def metrics(self, answers: Answers) -> Metrics:
        found: Metrics = {}
        for name, predictions in (("clean", answers.clean), ("robust", answers.attacked)):
            iou = class_iou(answers.labels, predictions, answers.classes)
            found |= {f"{name}_mean_iou": float(iou.nanmean()), f"{name}_class_iou": iou.tolist()}
        return found

    def class_counts(self, answers: Answers) -> Tensor:
        labels = answers.labels
        cases = (labels, answers.clean, answers.attacked)
        return torch.stack([_confusion(labels, one, answers.classes).diag() for one in cases])

    def describe(self, names: Names) -> str:
        return "make as many pixels wrong as possible"

    def answer_text(self, answer: Tensor, names: Names) -> str:
        present = answer[answer != UNLABELLED].unique().tolist()
        return ", ".join(map(names, present)) or "none"

    def caption(self, label: Tensor, prediction: Tensor, names: Names) -> str:
        right, parts = self.grades(label[None], prediction[None])
        return f"{int(right) / int(parts):.1%} right"

    def sample_columns(
        self, answers: Answers, names: Names, verdicts: SampleColumns, measures: SampleColumns
    ) -> SampleColumns:
        shares = {}
        for name, rows in (
            ("clean_accuracy", answers.clean),
            ("robust_accuracy", answers.attacked),
        ):
            right, parts = self.grades(answers.labels, rows)
            shares[name] = (right / parts).tolist()
        return super().sample_columns(answers, names, shares | verdicts, measures)


def class_iou(labels: Tensor, predictions: Tensor, classes: int) -> Tensor:
    """Return each class's intersection over union, over the labelled pixels of all images.

    It is NaN for a class that is neither in the labels nor predicted.
    """
    counts = _confusion(labels, predictions, classes).cpu().double()
    return counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())


def _confusion(labels: Tensor, predictions: Tensor, classes: int) -> Tensor:
    """Return the number of labelled pixels for each true class and each predicted one."""
    counts = labels.new_zeros(classes * classes, dtype=torch.long)
    for mask, predicted in zip(labels, predictions, strict=True):
        pairs = (mask.long() * classes + predicted)[mask != UNLABELLED]
        counts += pairs.bincount(minlength=len(counts))
    return counts.view(classes, classes)


def _is_one_hot(masks: Tensor) -> bool:
    return masks.ndim > 3 and bool((masks.sum(1) == 1).all())


def _masks(y: Tensor) -> Tensor:
    """Return the masks without the single channel that image readers give them."""
    return y[:, 0] if y.ndim > 3 and y.shape[1] == 1 else y
