"""The verifier: each sample's verdict and best example, and the only code that writes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, download, upload
from fw_plugins.core.rows import indices, mapped, select
from fw_plugins.errors import InputError
from fw_plugins.problem.draws import MOST_DRAWS, Answered, sequential_tally
from fw_plugins.problem.feasible_set import FeasibleBatch, FeasibleSet
from fw_plugins.problem.goals import Goal, Output

# A verdict at the user's own settings stands if its margin is this multiple of their error.
CLEARANCE = 4.0


class UndefinedOutputError(InputError):
    """The model answers a clean sample with NaN or infinity."""


class Judge(Protocol):
    """The model, as far as the verifier needs it."""

    batch_size: int
    own_error: float
    """By how much the user's own settings, such as TF32, may move a difference of two scores."""

    @property
    def randomised(self) -> bool:
        """Whether its answer differs from call to call."""

    def verdicts(self, inputs: Tensor, goal: Goal, *, is_exact: bool, votes: int) -> Output:
        """Return ``[votes, N, C]`` outputs of the unchanged model, at full precision if exact."""


@dataclass(frozen=True)
class Problem:
    """The samples under attack.

    Attributes:
        feasible: Where each may move.
        goal: What would be a success. It lies on the host.
    """

    feasible: FeasibleSet
    goal: Goal

    def __len__(self) -> int:
        return len(self.goal.labels)

    @property
    def samples(self) -> Tensor:
        """The numbers of all the samples."""
        return torch.arange(len(self), device=HOST)


@dataclass(frozen=True)
class Verifier:
    """Each sample's verdict (broken, proved or open), and its best example.

    No search is believed. An example counts only if it is feasible and the unchanged model, asked
    afresh and without any graph or surrogate, gives the attacker's answer.

    Attributes:
        examples: The example that broke each sample, or else its closest call. They lie in the
            feasible set's ``home``. All else is on the host.
        fooled: The share of the model's draws that the example fools: 0 or 1 unless the model is
            randomised.
        margin: The goal's margin at the example.
        distance: The norm of its perturbation.
        prediction: The model's answer to it.
        undefined: The model answered some candidate with NaN or infinity.
        has_proof: An exact method has shown that no example exists.
        draws: The number of draws that ``fooled`` is a share of.
        most_draws: The most that a randomised model's verdict may take.
    """

    examples: Tensor
    fooled: Tensor
    margin: Tensor
    distance: Tensor
    prediction: Tensor
    undefined: Tensor
    has_proof: Tensor
    draws: Tensor
    most_draws: int = MOST_DRAWS

    @classmethod
    def empty(cls, problem: Problem, most_draws: int = MOST_DRAWS) -> "Verifier":
        """Return a verifier that has seen nothing. Its examples are the clean samples."""
        feasible = problem.feasible
        zeros = torch.zeros(len(problem), dtype=torch.float32, device=HOST)
        return cls(
            examples=upload(feasible.x, feasible.home).to(
                feasible.space.dtype, copy=True, memory_format=torch.contiguous_format
            ),
            fooled=zeros,
            margin=zeros - torch.inf,
            distance=zeros.clone(),
            prediction=problem.goal.blank_predictions(),
            undefined=zeros.bool(),
            has_proof=zeros.bool(),
            draws=zeros + 1,
            most_draws=most_draws,
        )

    @property
    def broken(self) -> Tensor:
        """Flags for the samples that have a verified example."""
        return self.fooled > 0.5

    @property
    def proved(self) -> Tensor:
        """Flags for the samples that have no example at all. An example overrules a proof."""
        return self.has_proof & ~self.broken

    @property
    def open(self) -> Tensor:
        """Flags for the samples that are neither broken nor proved."""
        return ~self.broken & ~self.has_proof

    def points(self, batch: FeasibleBatch, samples: Tensor) -> Tensor:
        """Return the examples of ``samples`` as points of ``batch``, which holds just those."""
        examples = upload(select(self.examples, samples), batch.space.device)
        return batch.region.pull_inside(batch.point(examples))

    def verify(self, model: Judge, problem: Problem, samples: Tensor, points: Tensor) -> Tensor:
        """Check a candidate point for each of ``samples``, and keep those that are better.

        A sample may come up more than once. Returns flags for the candidates that were kept.
        """
        kept = [samples[:0].bool()]
        for rows in _batches(model, problem, samples):
            batch = problem.feasible.batch(samples[rows])
            inputs = batch.inputs(upload(points[rows], batch.space.device), exact=True)
            kept.append(self._verify(model, problem.goal, batch, samples[rows], inputs))
        return torch.cat(kept)

    def verify_inputs(
        self, model: Judge, problem: Problem, samples: Tensor, inputs: Tensor
    ) -> Tensor:
        """Do as ``verify`` does, for candidates that are the model's inputs to the last bit."""
        kept = [samples[:0].bool()]
        for rows in _batches(model, problem, samples):
            batch = problem.feasible.batch(samples[rows])
            stored = inputs[rows].to(batch.space.dtype).reshape(-1, *batch.space.shape)
            stored = upload(stored, batch.space.device)
            kept.append(self._verify(model, problem.goal, batch, samples[rows], stored))
        return torch.cat(kept)

    def verify_clean(self, model: Judge, problem: Problem) -> None:
        """Check the unperturbed samples, which breaks those that the model already gets wrong.

        Raises:
            UndefinedOutputError: If the model gives one of them no answer.
        """
        self._verify_origin(model, problem, problem.samples)
        if self.undefined.any():
            raise UndefinedOutputError(
                f"The model returns NaN or infinity for clean sample "
                f"{int(indices(self.undefined)[0])}, so it has no prediction to attack. "
                "Check its weights, its precision and the scale of the inputs."
            )

    def start_over(self, model: Judge, problem: Problem) -> None:
        """Forget the closest calls and the proofs, which say nothing under another norm or goal."""
        samples = indices(~self.broken)
        self.margin[samples] = -torch.inf
        self.has_proof.fill_(False)
        self._verify_origin(model, problem, samples)

    def prove(self, samples: Tensor) -> None:
        """Record that an exact method has ruled out every example for these samples."""
        self.has_proof[samples] = True

    def forget(self, samples: Tensor) -> None:
        """Let the next candidate of each of these samples stand, whether or not it seems better."""
        self.fooled[samples], self.margin[samples] = 0.0, -torch.inf

    def adopt(self, samples: Tensor, source: "Verifier") -> None:
        """Take over verdicts from another verifier, which has a row for each of ``samples``."""

        def overwrite(own: Tensor, new: Tensor) -> Tensor:
            return own.index_copy_(0, upload(samples, own.device), upload(new, own.device))

        mapped(overwrite, self, source)

    def merge(self, other: "Verifier") -> Tensor:
        """Take over the better examples of a verifier of the same problem, and flag them."""
        is_better = self._is_better(slice(None), other.broken, other.margin)
        undefined, rows = self.undefined | other.undefined, indices(is_better)
        self.adopt(rows, select(other, rows))
        self.undefined.copy_(undefined)
        return is_better

    def _verify_origin(self, model: Judge, problem: Problem, samples: Tensor) -> None:
        self.verify(model, problem, samples, problem.feasible.space.origin(len(samples)))

    def _verify(
        self, model: Judge, goal: Goal, batch: FeasibleBatch, samples: Tensor, inputs: Tensor
    ) -> Tensor:
        goal = select(goal, samples)
        facts = batch.admits(inputs), batch.region.norm(batch.point(inputs))
        tally, (is_feasible, distance) = self._tally(model, goal, inputs, facts)
        is_valid = is_feasible & tally.is_defined
        fooled, margin = tally.fooled * is_valid, tally.margin.where(is_valid, -torch.inf)
        is_first = self.margin[samples].isneginf() & ~self.broken[samples] & is_valid
        is_kept = self._is_better(samples, fooled > 0.5, margin) | is_first
        is_kept &= _is_best_of_its_sample(samples, fooled > 0.5, margin)
        rows, kept = indices(is_kept), samples[is_kept]
        if len(kept):
            home = self.examples.device
            chosen = inputs if len(rows) == len(inputs) else select(inputs, rows)
            self.examples.index_copy_(0, upload(kept, home), chosen.to(home))
        self.fooled[kept] = fooled[rows]
        self.margin[kept] = margin[rows]
        self.distance[kept] = distance[rows, 0].float()
        self.prediction[kept] = tally.prediction[rows]
        self.draws[kept] = tally.draws[rows]
        self.undefined[samples[~tally.is_defined]] = True
        return is_kept

    def _tally(
        self, model: Judge, goal: Goal, inputs: Tensor, facts: Sequence[Tensor]
    ) -> tuple[Answered, list[Tensor]]:
        """Return the model's answers on the host, and some ``facts`` from the device with them."""

        def draw(rows: Tensor, votes: int, *, is_exact: bool = False) -> tuple[Tensor, Tensor]:
            output = model.verdicts(
                select(inputs, rows), select(goal, rows), is_exact=is_exact, votes=votes
            )
            logits, scores = download(output.logits, output.real)
            return logits, scores

        if model.randomised:
            return sequential_tally(draw, goal, self.most_draws), download(*facts)
        output = model.verdicts(inputs, goal, is_exact=False, votes=1)
        logits, scores, *found = download(output.logits, output.real, *facts)
        # Full precision is several times as slow, so it decides only where rounding could.
        if model.own_error:
            is_clear = goal.margin(logits)[0].abs() >= CLEARANCE * goal.blur(model.own_error)
            if len(close := indices(~is_clear)):
                logits[:, close], scores[:, close] = draw(close, 1, is_exact=True)
        return Answered.of(goal, logits, scores), found

    def _is_better(self, samples: Tensor | slice, broken: Tensor, margin: Tensor) -> Tensor:
        """A success beats a failure, and otherwise the higher margin wins."""
        before = self.broken[samples]
        return (broken & ~before) | ((broken == before) & (margin > self.margin[samples]))


def _batches(model: Judge, problem: Problem, samples: Tensor) -> list[slice]:
    """Small samples are checked all at once, which costs a single wait for the device."""
    size = max(len(samples), 1) if problem.feasible.is_small else model.batch_size
    return [slice(first, first + size) for first in range(0, len(samples), size)]


def _is_best_of_its_sample(samples: Tensor, broken: Tensor, margin: Tensor) -> Tensor:
    """Flag one candidate for each sample: its best, and of equal ones the first."""
    order = margin.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
    order = order[broken[order].argsort(descending=True, stable=True)]
    rank = order.argsort()
    best = rank.new_full((int(samples.max()) + 1,), len(samples))
    return rank == best.scatter_reduce(0, samples, rank, "amin")[samples]
