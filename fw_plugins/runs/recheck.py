"""Stored verdicts, checked against the model at hand.

A fingerprint cannot see a library that the model calls, or a file that it reads. Running it can.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import mapped
from fw_plugins.data.dataset import Chunk
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import TF32_NOISE, Model
from fw_plugins.problem.goals import Goal, Misclassify, majority
from fw_plugins.problem.side_inputs import SideInputs
from fw_plugins.tasks import Task

# The shares by which the logits may shift on the same kind of device, and on another.
SAME_DEVICE_TOLERANCE, OTHER_DEVICE_TOLERANCE = 0.002, 0.02
# For the mean of a randomised model's votes, in standard errors.
SAMPLING_TOLERANCE = 8.0
# On this share of the samples, a rare draw may be among the votes of only one of the two runs.
RARE_DRAWS = 0.05
# The number of logits that a manifest keeps of each of the first samples.
KEPT_LOGITS = 16


def first_answers(model: Model, x: Tensor) -> dict[str, Any]:
    """Return some logits under a fixed seed, which also tell one amount of noise from another."""
    with seeded(0, model.device):
        logits = model.scores(x.to(model.device)).logits[:, :KEPT_LOGITS]
    values = logits.nan_to_num(0, 0, 0).flatten().tolist() if model.traits.obeys_seeds else []
    return {"logits": values, "device": model.device.type, "randomised": model.randomised}


class Recheck:
    """Tests whether a model repeats the answers that a run folder holds.

    Args:
        model: The model at hand.
        task: What its output means.
        then: The ``first_answers`` of the run's first start.
    """

    def __init__(self, model: Model, task: Task, then: Mapping[str, Any]) -> None:
        self.model, self.task, self.then = model, task, then
        self.is_same_device = then["device"] == model.device.type
        tolerance = SAME_DEVICE_TOLERANCE if self.is_same_device else OTHER_DEVICE_TOLERANCE
        self.tolerance = max(
            tolerance,
            4 * max(model.exact_noise, TF32_NOISE * (model.device.type != "cpu")),
            model.traits.batch_noise,
        )

    def repeats_first_answers(self, x: Tensor) -> bool:
        """Return whether the model gives the stored logits for the first samples, ``x``."""
        if self.then["randomised"] and self.model.randomised and not self.is_same_device:
            return True  # each kind of device has its own random numbers
        before, after = self.then["logits"], first_answers(self.model, x)["logits"]
        allowed = self.tolerance * max(map(abs, before), default=0.0)
        return len(before) == len(after) and all(
            abs(one - other) <= allowed for one, other in zip(before, after, strict=True)
        )

    def repeats(self, chunk: Chunk, stored: Evaluation, *, margins: bool) -> bool:
        """Return whether the model answers as before on each clean input and each stored example.

        Args:
            chunk: The samples, of which ``stored`` may hold only the first.
            stored: Their stored result, with its examples.
            margins: Whether the margins must be the same too, and not only the verdicts.
        """
        clean, examples = chunk.x[: len(stored)], stored.adversarial
        side = mapped(
            lambda part: part[: len(stored)], SideInputs.of(chunk.side_inputs, len(chunk.x))
        )
        goal = replace(
            self.task.goal(stored.labels.cpu(), self.model, chunk.first), side_inputs=side
        )
        if not self.task.has_classes:
            return clean.shape == examples.shape and self._repeats_margins(examples, goal, stored)
        # A sample that was wrong from the start keeps the margin that made it so.
        margin = stored.margin.where(stored.correct | self.task.is_plain, torch.nan)
        return (
            clean.shape == examples.shape
            and self._repeats(clean, goal, stored.prediction, None)
            and self._repeats(
                examples, goal, stored.adversarial_prediction, margin if margins else None
            )
        )

    def _repeats_margins(self, examples: Tensor, goal: Goal, stored: Evaluation) -> bool:
        """Return whether the examples have their stored margins, which say all of a verdict."""
        logits = self.model.verdicts(examples.to(self.model.device), goal).logits.cpu()
        margins, before = goal.margin(logits), stored.margin.cpu()
        # The margin of a graded task is a share, of which a rounding may turn a few parts.
        allowed = self.tolerance * (goal.magnitude(logits).amax(0) + self.task.is_graded)
        allowed += self.tolerance * before.nan_to_num(0, 0, 0).abs().median()
        if self.model.randomised:
            allowed += SAMPLING_TOLERANCE * margins.std(0).nan_to_num(0) / len(logits) ** 0.5
        now = margins.mean(0)
        differs = ~(((now - before).abs() <= allowed) | (now == before))
        return bool(differs.float().mean() <= (RARE_DRAWS if self.model.randomised else 0))

    def _repeats(
        self, inputs: Tensor, goal: Goal, prediction: Tensor, margin: Tensor | None
    ) -> bool:
        verdicts = self.model.verdicts(inputs.to(self.model.device), goal)
        logits, scores, labels = verdicts.logits.cpu().float(), verdicts.real.cpu(), goal.labels
        now = majority(goal.predict(scores).where(goal.is_defined(scores), -1))
        margins = Misclassify(labels, self.model.classes).margin(logits)
        allowed = self.tolerance * logits.nan_to_num(0, 0, 0).abs().amax((0, 2))
        if self.model.randomised:
            allowed += SAMPLING_TOLERANCE * margins.std(0).nan_to_num(0) / len(logits) ** 0.5
        is_clear = margins.mean(0).abs() > allowed
        differs = (now < 0) | (is_clear & ((now == labels) != (prediction.cpu() == labels)))
        if margin is not None:
            differs |= (goal.margin(logits).mean(0) - margin.cpu()).abs() > allowed
        return bool(differs.float().mean() <= (RARE_DRAWS if self.model.randomised else 0))
