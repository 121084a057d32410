"""Stored verdicts, checked against the model at hand.

Fingerprints see a model's weights and its layers' own code. Only running it shows a change to a
helper function, a library or a file that it reads.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fw_plugins.data.chunks import Chunk
from fw_plugins.errors import InputError
from fw_plugins.evaluation.aim import Aim
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model
from fw_plugins.problem.goals import Goal, Misclassify, majority

# The shares by which the logits may shift on the same kind of device, and on another.
SAME_DEVICE_TOLERANCE, OTHER_DEVICE_TOLERANCE = 0.002, 0.02
# For the mean of a randomised model's votes, in standard errors.
SAMPLING_TOLERANCE = 8.0
# On this share of the samples, a rare draw may be among the votes of only one of the two runs.
RARE_DRAWS = 0.05


class OtherAnswersError(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"{folder} holds a different run: the model now gives other answers. "
            "Restore that model to resume the run, or choose another folder."
        )


def first_answers(model: Model, x: Tensor) -> dict[str, Any]:
    """Some logits, under a fixed seed. They also tell one amount of noise from another."""
    with seeded(0, model.device):
        logits = model.scores(x.to(model.device)).logits[:, :16].nan_to_num(0, 0, 0).flatten()
    values = logits.tolist() if model.traits.obeys_seeds else []
    return {"logits": values, "device": model.device.type, "randomised": model.randomised}


class Recheck:
    """``then`` and ``now`` are the ``first_answers`` of the run's first start, and of this one."""

    def __init__(self, model: Model, aim: Aim, then: dict[str, Any], now: dict[str, Any]) -> None:
        self.model, self.aim, self.then, self.now = model, aim, then, now
        self.is_same_device = then["device"] == now["device"]
        self.share = SAME_DEVICE_TOLERANCE if self.is_same_device else OTHER_DEVICE_TOLERANCE
        self.share = max(self.share, 4 * model.noise, model.traits.batch_noise)

    def agrees_at_first(self) -> bool:
        if self.then["randomised"] and self.now["randomised"] and not self.is_same_device:
            return True  # each kind of device has its own random numbers
        before, after = self.then["logits"], self.now["logits"]
        allowed = self.share * max(map(abs, before), default=0.0)
        return len(before) == len(after) and all(
            abs(a - b) <= allowed for a, b in zip(before, after, strict=True)
        )

    def agrees(self, chunk: Chunk, stored: Evaluation) -> bool:
        """On every clean input and every stored example."""
        clean, examples = chunk.x[: len(stored)], stored.adversarial
        goal = self.aim.goal(stored.labels.cpu(), self.model.classes, chunk.first)
        # A sample that was wrong from the start keeps the margin that made it so.
        margin = stored.margin.where(stored.correct | self.aim.is_plain, torch.nan)
        return (
            clean.shape == examples.shape
            and self._repeats(clean, goal, stored.prediction, None)
            and self._repeats(examples, goal, stored.adversarial_prediction, margin)
        )

    def _repeats(
        self, inputs: Tensor, goal: Goal, prediction: Tensor, margin: Tensor | None
    ) -> bool:
        verdicts = self.model.verdicts(inputs.to(self.model.device))
        logits = verdicts.logits.cpu().float()
        scores = verdicts.real.cpu()
        labels, now = goal.labels, majority(goal.predict(scores).where(goal.is_defined(scores), -1))
        margins = Misclassify(labels, self.model.classes).margin(logits)
        allowed = self.share * logits.nan_to_num(0, 0, 0).abs().amax((0, 2))
        if self.model.randomised:
            allowed += SAMPLING_TOLERANCE * margins.std(0).nan_to_num(0) / len(logits) ** 0.5
        is_clear = margins.mean(0).abs() > allowed
        differs = (now < 0) | (is_clear & ((now == labels) != (prediction.cpu() == labels)))
        if margin is not None:
            differs |= (goal.margin(logits).mean(0) - margin.cpu()).abs() > allowed
        return bool(differs.float().mean() <= RARE_DRAWS * self.model.randomised)
