"""The settings and the call that SFW and ASFW share."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fw_plugins.attacks.result import AttackResult, GradientWarning
from fw_plugins.attacks.run import Run
from fw_plugins.core.checks import (
    as_tensor,
    checked_inputs,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from fw_plugins.core.rows import concatenate, indices, mapped, select
from fw_plugins.errors import InputError
from fw_plugins.models.bpda.detect import obstacles
from fw_plugins.models.bpda.rules import CUTS
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.goals import LOSSES, LossName
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, goal_of

# So many batches of samples are on the device at once. The slots stay full as they retire.
BATCHES_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Attack(Threat, ABC):
    steps: int
    momentum: float
    seed: int | None
    """None draws from the global generators, as PGD does."""
    loss: LossName = "ce"
    targeted: bool = False
    """Read ``y`` as the classes to reach."""
    n_restarts: int = 1
    """Runs in all. Those after the first start at random."""
    eot_iter: int = 1
    """Draws of a randomised model per gradient. Left at 1, such a model gets 10."""
    eot_growth: float = 1.0
    """Multiplies the draws after every ``eot_every`` steps."""
    eot_every: int = 10
    batch_size: int = 128
    progress: bool = False
    keep_modes: bool = False
    """Attack the model in the train or eval modes that it is in, instead of in eval mode."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("loss", self.loss, LOSSES)
        for name in ("steps", "n_restarts", "eot_iter", "eot_every", "batch_size"):
            require_count(name, getattr(self, name))
        if self.seed is not None:
            require_count("seed", self.seed, 0)
        for name in ("targeted", "progress", "keep_modes"):
            require_flag(name, getattr(self, name))
        for name in ("momentum", "eot_growth"):
            require_number(name, getattr(self, name))
        if not 0 <= self.momentum < 1:
            raise InputError(f"momentum must be at least 0 and below 1, but is {self.momentum}.")
        if not self.eot_growth >= 1:
            raise InputError(f"eot_growth must be at least 1, but is {self.eot_growth}.")

    @abstractmethod
    def _search(self, run: Run, samples: Tensor) -> None:
        """Attack these samples of the run."""

    def __call__(
        self, model: UserModel, x: Any, y: Any = None, *, mask: Any = None
    ) -> AttackResult:
        """Attack ``x``. Without ``y``, the model's own predictions serve as labels.

        ``mask`` broadcasts to ``x``, and is 0 where a value must not change.
        """
        module, parts = as_module(model), []
        with eval_mode(module, keep_modes=self.keep_modes):
            inputs = checked_inputs(x)
            device = device_of(module, inputs.device)
            domain = Domain(self, inputs, device, mask)
            if len(inputs) == 0 and (y is None or as_tensor("y", y).numel() == 0):
                return _nothing(inputs)
            bar = tqdm(
                total=len(inputs),
                desc=type(self).__name__,
                disable=not self.progress,
                unit_scale=True,
            )
            with seeded(self.seed, device), bar:
                known = probe(module, inputs, self.batch_size)
                if known.mixes_samples:  # evenly, so that no batch has the statistics of a few
                    known.batch_size = -(-len(inputs) // -(-len(inputs) // self.batch_size))
                known.randomised |= self.eot_iter > 1
                labels = None if y is None else self._labels(as_tensor("y", y), known.classes)
                goal = goal_of(known, inputs, labels, targeted=self.targeted)
                size = BATCHES_AT_ONCE * known.batch_size
                for rows in (slice(first, first + size) for first in range(0, len(inputs), size)):
                    problem = Problem(domain.around(rows), mapped(lambda part: part[rows], goal))  # noqa: B023
                    found = self.solve(known, problem, bar)
                    parts.append(mapped(lambda part: part.to(inputs.device), found))
            result = concatenate(parts)
        if result.untested.any():
            warnings.warn(
                f"{int(result.untested.sum())} of {len(inputs)} samples withstood the attack, but "
                "the model's own gradient for them was zero or not finite, so they met at most a "
                "surrogate. That is gradient masking, not robustness: test it with evaluate.",
                GradientWarning,
                stacklevel=2,
            )
        return result

    def _labels(self, y: Tensor, classes: int) -> Tensor:
        return y

    def solve(self, model: Model, problem: Problem, bar: Any = None) -> AttackResult:
        """Samples that have no gradient to follow are attacked again, with a surrogate."""
        run = Run(model, problem, lambda step: self._draws(step, model.draws))
        run.watch(bar, self.steps * self.n_restarts)
        failure = None
        try:
            self._search(run, problem.samples)
        except NoGradientError as error:
            failure, run.blind[:] = error, True
        blind = indices(run.blind & ~run.best.success)
        if len(blind):
            # Whoever cuts the graph on purpose is told so, since the ensemble checks such a guess.
            kinds = obstacles(model, select(run.best.examples, blind[:4])) - {"detach", "relu"}
            if failure is not None and not kinds & CUTS:
                raise failure
            if kinds:
                run.surrogates = kinds & CUTS or kinds - {"preprocessing"} or kinds
                self._search(run, problem.samples if model.mixes_samples else blind)
        return run.result()

    def _draws(self, step: int, default: int) -> int:
        first = default if self.eot_iter == 1 else self.eot_iter
        return round(first * self.eot_growth ** (step // self.eot_every))


def _nothing(inputs: torch.Tensor) -> AttackResult:
    flags, scores = inputs.new_zeros(0, dtype=torch.bool), inputs.new_zeros(0, dtype=torch.float32)
    return AttackResult(inputs.clone(), flags, scores, scores, scores, scores, flags)
