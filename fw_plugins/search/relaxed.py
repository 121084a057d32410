"""Frank-Wolfe searches that a relaxed model guides, while the real model judges every point."""

from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.models.bpda.guide import Guide
from fw_plugins.models.model import Model
from fw_plugins.problem.goals import Output
from fw_plugins.search.frank_wolfe import FrankWolfe, FrankWolfeMeasures, FrankWolfeState
from fw_plugins.search.search import State

# The steps' widths at the start and at the end of a run, as shares of a step. The first hides
# the steps almost wholly, and at the last the relaxed model nearly equals the real one.
FIRST_WIDTH, LAST_WIDTH = 0.3, 0.01


@dataclass(frozen=True)
class RelaxedState(FrankWolfeState):
    """The state of relaxed jobs.

    Attributes:
        relaxed_loss: The guide's loss at the latest point.
    """

    relaxed_loss: Tensor


@dataclass(frozen=True)
class RelaxedMeasures(FrankWolfeMeasures):
    """What relaxed jobs report.

    Attributes:
        relaxed_loss: The guide's loss at the last point. It says how close the job came even where
            the real scores are flat.
    """

    relaxed_loss: Tensor


@dataclass(frozen=True, kw_only=True)
class RelaxedFrankWolfe(FrankWolfe):
    """Frank-Wolfe on a guide whose steps sharpen during the run: graduated optimisation.

    Wide steps show which way to go, and narrow ones where the steps are, so that no budget stays
    on a value that does not cross one. A step costs three passes: two through the guide, and one
    through the real model, whose answer alone is reported.

    Attributes:
        guide: The relaxed model, or the user's surrogate.
        last_width: The steps' width at the end. Each job brings its first one.
        momentum: High by default, since the gradient of narrow steps changes from point to point.
    """

    guide: Guide
    last_width: float = LAST_WIDTH
    momentum: float = 0.75

    def start(self, state: State) -> RelaxedState:
        plain = super().start(state)
        shared = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return RelaxedState(**shared, relaxed_loss=per_job(-torch.inf, state.point))

    def strength(self, state: FrankWolfeState) -> Tensor:
        """Return each job's width, which falls geometrically from its first to the last."""
        progress = (state.step / (state.steps - 1).clamp_min(1)).clamp_max(1)
        return state.smoothing * torch.pow(self.last_width / state.smoothing, progress)

    def query(
        self, state: FrankWolfeState, model: Model, inputs: Tensor
    ) -> tuple[Output, list[Tensor]]:
        assert isinstance(state, RelaxedState)
        losses = partial(self.losses, state)
        relaxed, gradients = self.guide.gradients(inputs, losses, self.strength(state), state.goal)
        loss = losses(relaxed.logits)[:, 0].to(state.relaxed_loss.dtype)
        copy_where(~state.done, loss, state.relaxed_loss)
        with torch.no_grad():
            return model(inputs, goal=state.goal), gradients

    def _is_finished(
        self, state: FrankWolfeState, loss: Tensor, is_feasible: Tensor | None
    ) -> Tensor:
        """A small gap is no reason to rest here, since the steps are still sharpening."""
        finished = state.stopping.is_finished(state, loss)
        return finished if is_feasible is None else finished & is_feasible

    def measures(self, state: FrankWolfeState) -> RelaxedMeasures:
        assert isinstance(state, RelaxedState)
        return RelaxedMeasures(**vars(super().measures(state)), relaxed_loss=state.relaxed_loss)
