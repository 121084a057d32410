"""The ensemble's settings, and its run over one chunk and over all the data."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.attacks.task import Task
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.evaluation import stages
from fw_plugins.evaluation.contest import Contest
from fw_plugins.evaluation.data import Chunk, chunks, count_of, counting_from, in_memory
from fw_plugins.evaluation.journal import Journal
from fw_plugins.evaluation.members import Member, check_members, offer_examples, run_member
from fw_plugins.evaluation.reference import run_autoattack, unit_radius
from fw_plugins.evaluation.result import Cost, Evaluation, add_costs
from fw_plugins.problem.checks import as_tensor, checked_labels, require_choice, require_count
from fw_plugins.problem.devices import PRECISIONS, Precision, default_batch_size, loading_options
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.isolation import borrowed, seeded
from fw_plugins.problem.model import Classifier
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.wrapping import Model, as_module, device_of

Effort = Literal["quick", "standard", "reference"]

# Six rungs hold 63 rounds of restarts and Square, which is about what AutoAttack spends.
RUNGS = {"quick": 1, "standard": 6, "reference": 6}
# A randomised model's rounds cost ten times as much.
RANDOMISED_RUNGS = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class Ensemble(Threat):
    smaller_eps: Sequence[float] = ()
    """Radii to try before ``eps``, in rising order, for a curve."""
    effort: Effort = "standard"
    seed: int = 0
    members: Sequence[Member] = ()
    """More attacks, for the samples that are left."""
    batch_size: int | None = None
    """None chooses by device and input size. It halves when a GPU runs out of memory."""
    chunk_size: int | None = None
    """Samples per separately seeded and audited unit of work. None chooses by input size."""
    precision: Precision = "model"
    """For the first, cheap stages. Close calls and every verdict use the model's own."""
    progress: bool = False
    keep_modes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("effort", self.effort, RUNGS)
        require_choice("precision", self.precision, PRECISIONS)
        require_count("seed", self.seed, 0)
        for name in ("batch_size", "chunk_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        check_members(self.members)
        for eps in self.smaller_eps:
            self._threat(eps)

    @classmethod
    def over(cls, eps: Numbers, **settings: Any) -> "Ensemble":
        """``eps`` is one radius, or a list of them in any order."""
        radii = as_tensor("eps", eps)
        if radii.ndim > 1 or radii.numel() == 0:
            raise InputError(f"eps must be a number or a list of numbers, but is {eps!r:.60}.")
        *smaller, largest = radii.unique().tolist()
        return cls(eps=largest, smaller_eps=tuple(smaller), **settings)

    @property
    def radii(self) -> tuple[float, ...]:
        return (*self.smaller_eps, float(as_tensor("eps", self.eps).max()))

    def __call__(self, model: Model, data: Any, *, mask: Any = None) -> Evaluation:
        """A mask, or an eps that varies, needs ``data`` to be a pair ``(x, y)``."""
        module, whole = as_module(model), None
        if (pair := in_memory(data)) is not None:
            # All of it is at hand, so all of it is checked before any is attacked.
            whole = Domain(self, pair[0], torch.device("cpu"), mask)
            if len(whole.x) == 0:
                return self._blank(whole.x, torch.zeros(0, dtype=torch.long), 2)
        parts, loading = [], loading_options(device_of(module, torch.device("cpu")), workers=0)
        bar = tqdm(total=count_of(data), desc="evaluate", unit="sample", disable=not self.progress)
        with bar, seeded(self.seed, torch.device("cpu")):  # a loader may shuffle
            for chunk in chunks(data, self.chunk_size, **loading):
                checked = pair[1] if pair and chunk.number == 0 else None
                parts.append(self.run_chunk(module, chunk, bar.set_postfix_str, whole, checked))
                bar.update(len(chunk.x))
        if not parts:
            raise NoSamplesError
        return Evaluation.join(parts)

    def run_chunk(
        self,
        model: nn.Module,
        chunk: Chunk,
        announce: Callable[[str], object],
        whole: Domain | None = None,
        all_labels: Tensor | None = None,
        journal: Journal | None = None,
    ) -> Evaluation:
        """The result depends on the chunk, the seed and the batch size, and on no other chunk."""
        device = device_of(model, chunk.x.device)
        seed = int(np.random.SeedSequence([self.seed, chunk.number]).generate_state(1)[0])
        batch_size = self.batch_size or default_batch_size(chunk.x[0], device)
        while True:
            try:
                with (
                    borrowed(model, keep_modes=self.keep_modes),
                    seeded(seed, device),
                    counting_from(chunk.first),
                ):
                    classifier = Classifier(model, chunk.x, batch_size)
                    if journal is not None:
                        journal.begin(batch_size, classifier.sizes)
                    if all_labels is not None:
                        checked_labels(all_labels, len(all_labels), classifier.classes)
                    return self._attack(classifier, chunk, whole, batch_size, announce, journal)
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
                batch_size //= 2

    def search(self, contest: Contest) -> None:
        rungs = RUNGS[self.effort]
        if contest.task.classifier.randomised:
            rungs = min(rungs, RANDOMISED_RUNGS)
        stages.search(contest, rungs, PRECISIONS[self.precision])
        for member in self.members:
            run_member(contest, member)
        if self.effort == "reference":
            run_autoattack(contest)

    def _attack(
        self,
        classifier: Classifier,
        chunk: Chunk,
        whole: Domain | None,
        batch_size: int,
        announce: Callable[[str], object],
        journal: Journal | None,
    ) -> Evaluation:
        if classifier.mixes_samples:
            raise InputError(
                "With BatchNorm in train mode a prediction depends on the rest of the batch, so "
                "no example can be verified. Evaluate the model in eval mode."
            )
        given, rows = chunk.x, torch.arange(len(chunk.x), device="cpu")
        chunk = replace(chunk, x=given.to(classifier.device, non_blocking=given.is_cpu))
        largest = self._domain(chunk, rows, self.eps, whole)
        if self.effort == "reference":
            unit_radius(largest)
        labels = Task.of(classifier, largest, chunk.y, targeted=False, batch_size=batch_size).labels
        outcome = self._blank(given, labels, classifier.classes)
        outcome.stages["clean"] = Cost(classifier.passes)
        if classifier.randomised:
            outcome.doubts["randomised"] = len(rows)

        for index, eps in enumerate([*self.smaller_eps, self.eps]):
            domain = self._domain(chunk, rows, eps, whole)
            task = Task(classifier, domain, labels[rows], False, batch_size)
            contest = Contest(task, announce, journal)
            _begin(contest, outcome, rows, is_first=index == 0)
            if as_tensor("eps", eps).max() > 0 and len(contest.standing()):
                self.search(contest)
            outcome = _record(contest, outcome, rows)
            rows = rows[~contest.ledger.success.cpu()]
            if len(rows) == 0:
                break
        return outcome

    def _threat(self, eps: Numbers) -> Threat:
        settings = {field.name: getattr(self, field.name) for field in fields(Threat)}
        return Threat(**{**settings, "eps": eps})

    def _domain(self, chunk: Chunk, rows: Tensor, eps: Numbers, whole: Domain | None) -> Domain:
        mask = None
        if whole is not None:
            mask = None if whole.mask is None else whole.mask[chunk.first + rows]
            if as_tensor("eps", eps).numel() > 1:
                eps = whole.eps[chunk.first + rows]
                eps = eps[:, 0] if eps.shape[1:] == (1,) else eps
        return Domain(self._threat(eps), chunk.x[rows], chunk.x.device, mask)

    def _blank(self, x: Tensor, labels: Tensor, classes: int) -> Evaluation:
        labels = labels.to(x.device)
        return Evaluation(
            norm=self.norm,
            radii=self.radii,
            classes=classes,
            labels=labels,
            prediction=labels.clone(),
            withstood=torch.full_like(labels, -1),
            broken_by=(None,) * len(x),
            adversarial=x.clone(memory_format=torch.contiguous_format),
            adversarial_prediction=labels.clone(),
            margin=torch.zeros_like(labels, dtype=torch.float32),
            distance=torch.zeros_like(labels, dtype=torch.float32),
            stages={},
            doubts=Counter(),
        )


def _begin(contest: Contest, outcome: Evaluation, rows: Tensor, *, is_first: bool) -> None:
    """Score the clean inputs, or take up the closest calls of the last radius."""
    ledger = contest.ledger

    def score_clean() -> Tensor:
        ledger.offer_clean()
        return ledger.prediction.clone()

    if is_first:
        with contest.stage("clean"):
            outcome.prediction.copy_(contest.piece(score_clean))
        outcome.withstood.add_(~ledger.success.to(outcome.labels.device))
        return
    with contest.stage("opening"):
        for samples in contest.task.batches(contest.task.all_rows):
            closest = outcome.adversarial[rows[samples.cpu()]]
            contest.piece(offer_examples, contest, samples, closest)


def _record(contest: Contest, outcome: Evaluation, rows: Tensor) -> Evaluation:
    ledger, device = contest.ledger, outcome.labels.device
    outcome.withstood[rows] += ~ledger.success.to(device)
    outcome.adversarial[rows] = ledger.examples.to(device)
    outcome.adversarial_prediction[rows] = ledger.prediction.to(device)
    outcome.margin[rows] = ledger.margin.to(device)
    outcome.distance[rows] = ledger.distance.to(device)
    broken_by = list(outcome.broken_by)
    for sample, stage in contest.broken_by.items():
        broken_by[rows[sample]] = stage
    return replace(
        outcome,
        broken_by=tuple(broken_by),
        stages=add_costs([outcome.stages, contest.costs]),
        doubts=outcome.doubts | contest.doubts,
    )
