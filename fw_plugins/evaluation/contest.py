"""One chunk of samples under attack at one eps: what every stage reads and adds to."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any, TypeVar

import torch
from torch import Tensor

from fw_plugins.attacks.ledger import Ledger
from fw_plugins.attacks.task import Task
from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.journal import Journal, Record
from fw_plugins.evaluation.result import Cost
from fw_plugins.problem.isolation import new_seed, seeded
from fw_plugins.problem.losses import leads
from fw_plugins.problem.neighbourhood import Neighbourhood

# AutoAttack's number of target classes, whatever the model's number of classes.
RIVALS = 9

T = TypeVar("T")


class Contest:
    def __init__(
        self, task: Task, announce: Callable[[str], object], journal: Journal | None = None
    ) -> None:
        self.task, self.announce, self.journal = task, announce, journal
        self.ledger = Ledger(task)
        self.draws = task.classifier.draws
        self.leads = self.ledger.margin[:, None].repeat(1, task.classifier.classes)
        """Each class's best lead over the label, at any point that any stage has tried."""
        self.undefined = torch.zeros_like(task.labels)
        """How often the model has answered NaN near each sample."""
        self.has_gradient = True
        self.saw_flat_scores = False
        self.broken_by: dict[int, str] = {}
        self.costs: dict[str, Cost] = {}
        self.doubts: Counter[Doubt] = Counter()
        self._pieces = 0

    def piece(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do one separately seeded piece of work, unless the journal holds its outcome."""
        seed, self._pieces = new_seed(), self._pieces + 1
        if self.journal is not None and (done := self.journal.replay()) is not None:
            value: T = self._restore(*done)
            return value
        with seeded(seed, self.task.classifier.device):
            value = work(*arguments)
        if self.journal is not None:
            self.journal.add(*self._records(value), continues=self._pieces > 1)
        return value

    def _records(self, value: object) -> tuple[Record, Record]:
        """What steers the stages, kept for every piece, and what is only needed of the last."""
        ledger = self.ledger
        piece = {
            "value": value,
            "scores": torch.stack([ledger.fooled, ledger.margin]),
            "state": (self.has_gradient, self.saw_flat_scores, self.task.classifier.passes),
        }
        return piece, {
            "tensors": self._found_tensors(),
            "broken_by": dict(self.broken_by),
            "costs": {name: astuple(cost) for name, cost in self.costs.items()},
        }

    def _found_tensors(self) -> list[Tensor]:
        ledger = self.ledger
        return [ledger.examples, ledger.distance, ledger.prediction, self.leads, self.undefined]

    def _restore(self, piece: Record, findings: Record | None) -> Any:
        self.ledger.fooled.copy_(piece["scores"][0])
        self.ledger.margin.copy_(piece["scores"][1])
        self.has_gradient, self.saw_flat_scores, self.task.classifier.passes = piece["state"]
        if findings is not None:
            for tensor, stored in zip(self._found_tensors(), findings["tensors"], strict=True):
                tensor.copy_(stored)
            self.broken_by = findings["broken_by"]
            self.costs = {name: Cost(*cost) for name, cost in findings["costs"].items()}
        value = piece["value"]
        return value.to(self.leads.device) if isinstance(value, Tensor) else value

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Book the passes, the seconds and the samples that fall inside to ``name``."""
        self.announce(name)
        fallen, passes = self.ledger.success, self.task.classifier.passes
        start = time.perf_counter()
        yield
        broken = (self.ledger.success & ~fallen).nonzero()[:, 0].tolist()
        self.broken_by.update(dict.fromkeys(broken, name))
        cost = Cost(self.task.classifier.passes - passes, time.perf_counter() - start, len(broken))
        self.costs[name] = self.costs.get(name, Cost()) + cost

    def standing(self, among: Tensor | None = None) -> Tensor:
        """The samples that have not fallen, closest call first."""
        samples = self.task.all_rows if among is None else among
        samples = samples[~self.ledger.success[samples]]
        return samples[self.ledger.margin[samples].argsort(descending=True, stable=True)]

    def rivals(self, samples: Tensor) -> Tensor:
        """``[samples, rivals]``: the wrong classes that have come closest, best first."""
        seen = self.leads[samples].clamp_min(torch.finfo(self.leads.dtype).min)
        seen.scatter_(1, self.task.labels[samples, None], -torch.inf)
        return seen.topk(min(RIVALS, seen.shape[1] - 1), dim=1).indices

    def note(self, samples: Tensor, seen: Tensor) -> None:
        self.undefined.index_add_(0, samples, seen.isnan().any(1).long())
        seen = seen.detach().to(self.leads.dtype).nan_to_num(-torch.inf)
        self.leads.scatter_reduce_(0, samples[:, None].expand_as(seen), seen, "amax")

    @torch.no_grad()
    def query(
        self, samples: Tensor, near: Neighbourhood, point: Tensor, draws: int | None = None
    ) -> Tensor:
        """Every class's lead at one point per row, without gradients."""
        inputs = near.inputs(point)
        drawn = [self.task.logits(inputs) for _ in range(draws or self.draws)]
        return leads(torch.stack(drawn).mean(0), self.task.labels[samples]).nan_to_num(-torch.inf)

    def offer(self, samples: Tensor, near: Neighbourhood, point: Tensor, margin: Tensor) -> None:
        """Put each sample's best row before the verifier, if it claims to be an improvement."""
        margin = margin.to(self.ledger.margin.dtype)
        rows = torch.arange(len(samples), device=samples.device)
        best = self.ledger.margin.scatter_reduce(0, samples, margin, "amax")
        wins = (margin == best[samples]) & (margin > self.ledger.margin[samples])
        winner = torch.full_like(self.task.labels, -1)
        winner.scatter_reduce_(0, samples, rows.where(wins, -1), "amax")
        for chosen in self.task.batches(winner[(winner >= 0) & ~self.ledger.success]):
            self.ledger.offer(samples[chosen], near[chosen], point[chosen])
