"""The training attack: exactly K gradients, with no wait for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import checked_inputs, checked_labels, leading_classes
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.engine.executors import Replay
from fw_plugins.models.isolation import eval_mode
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import all_modules, device_of
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem
from fw_plugins.search.frank_wolfe import FrankWolfeState
from fw_plugins.search.search import Jobs, State, take_step
from fw_plugins.training.ascent import Ascent, TrainingGoal
from fw_plugins.training.budgets import Budget
from fw_plugins.training.objectives import Objective, Trades


@dataclass(frozen=True)
class Attacked:
    examples: Tensor
    """The last iterate."""
    steps: int
    distortion: Tensor
    """NaN where it means nothing: outside Linf, and without an attack."""
    losses: Tensor | None = None
    """``[steps + 1, B]``: the objective at the start and after each step, if asked for."""


class TrainingAttack:
    """Learns the model's ways and the inputs' form from the batch ``x``."""

    def __init__(
        self,
        module: nn.Module,
        threat: Threat,
        x: Tensor,
        precision: torch.dtype | None,
        budget: Budget,
        objective: Objective | None,
    ) -> None:
        self.threat, self.precision = threat, precision
        with eval_mode(module):
            self.model = probe(module, checked_inputs(x), len(x), pads=False)
        self.domain = Domain(threat, x[:1], self.model.device)
        self.eps = self.domain.eps.to(self.domain.device, self.domain.dtype).flatten(1)
        # A shorter attack is the beginning of the longest, so one search and its graph serve all.
        self.search = Ascent(
            steps=max(budget.steps, budget.check_steps),
            rule=Harmonic(budget.c),
            momentum=budget.attack_momentum,
            objective=objective,
            distortion=threat.norm == "Linf",
            precision=precision,
        )
        # Otherwise the first step also finds the clean logits.
        self._starts_at_random = budget.starts_at_random and not (
            objective and objective.reads_clean
        )
        self._modules = all_modules(module)
        self._buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self._addresses: list[int] = []
        self._replay = Replay(self.model)

    def suits(self, x: Tensor) -> bool:
        same_form = (x.shape[1:], x.dtype) == (self.domain.x.shape[1:], self.domain.x.dtype)
        return same_form and device_of(self.model.module, self.domain.device) == self.domain.device

    def check(self, x: Tensor, y: Tensor) -> None:
        Domain(self.threat, checked_inputs(x), x.device)
        checked_labels(leading_classes(y, self.model.classes), len(x), self.model.classes)

    def is_flawed(self, x: Tensor, y: Tensor) -> Tensor:
        """The gist of ``check``, as a flag that stays on the device."""
        totals = class_shares(y, self.model.classes).sum(1)
        return ~(self.domain.within_bounds(x.flatten(1)).all() & ((totals - 1).abs() < 0.01).all())

    def __call__(
        self, x: Tensor, y: Tensor, steps: int, *, scale: float = 1.0, measures: bool = False
    ) -> Attacked:
        """Within ``scale`` times eps. The losses of ``measures`` cost one more forward pass."""
        search, losses = self.search, []
        with eval_mode(self.model.module):
            may_replay = self._is_ready_for_replay()
            near = self.domain.space.around(
                x.flatten(1).to(self.eps), scale * self.eps.expand(len(x), -1)
            )
            state, goal = self._start(near, class_shares(y, self.model.classes))
            for _ in range(steps):
                if not (may_replay and self._replay.replayed(search, state)):
                    take_step(search, state, self.model)
                losses.append(goal.value.clone())
            examples = near.inputs(state.point)
            if measures:
                with self.model.lowered(self.precision), torch.no_grad():
                    losses.append(search.values(state, self.model(examples).logits))
            distortion = search.measures(state).get("distortion", goal.value * torch.nan)
            return Attacked(examples, steps, distortion, torch.stack(losses) if measures else None)

    def _start(self, near: FeasibleSet, shares: Tensor) -> tuple[FrankWolfeState, TrainingGoal]:
        logits = torch.zeros_like(shares, dtype=near.clean.dtype)
        goal = TrainingGoal(
            shares.argmax(1), shares=shares, clean_logits=logits, value=logits[:, 0].clone()
        )
        rows = torch.arange(len(shares), device=shares.device)
        jobs, origin = Jobs.of(self.search, "clean", rows, rows), torch.zeros_like(near.clean)
        if self._starts_at_random:
            origin = near.region.farthest(torch.rand_like(origin).sub_(0.5))
        state = State.at(origin, Problem(near, goal), jobs, self.model.classes)
        return self.search.start(state), goal

    def _is_ready_for_replay(self) -> bool:
        """A graph reads fixed addresses, but ``eval_mode`` gives the model new buffers."""
        objective = self.search.objective
        # A graph would freeze whatever a user's function reads from Python, such as a schedule.
        if not self._replay.is_possible or (objective and type(objective.function) is not Trades):
            return False
        addresses = []
        for module in self._modules:
            for name, buffer in list(module.named_buffers(recurse=False)):
                kept = self._buffers.setdefault((module, name), buffer)
                if (kept.shape, kept.dtype) != (buffer.shape, buffer.dtype):
                    kept = self._buffers[module, name] = buffer
                setattr(module, name, kept.copy_(buffer))
            addresses += [part.data_ptr() for part in module.buffers(recurse=False)]
            addresses += [part.data_ptr() for part in module.parameters(recurse=False)]
        if self._addresses and addresses != self._addresses:  # some optimizers rebind the weights
            self._replay = Replay(self.model)
        self._addresses = addresses
        return True


def class_shares(y: Tensor, classes: int) -> Tensor:
    """Any form of labels as rows that add up to 1."""
    if y.shape[1:] == (classes,):
        return y.to(torch.float32, copy=True)
    column = y.reshape(-1, 1)
    if classes == 2 and y.is_floating_point():  # the probability of class 1
        return torch.cat([1 - column, column], 1).float()
    return (column == torch.arange(classes, device=y.device)).float()
