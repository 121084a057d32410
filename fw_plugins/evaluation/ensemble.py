"""The ensemble's settings, and its run over all the data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import (
    as_tensor,
    checked_labels,
    require_choice,
    require_count,
    require_flag,
)
from fw_plugins.core.devices import PRECISIONS, Precision, default_batch_size, loading_options
from fw_plugins.core.regions import REGIONS, Norm
from fw_plugins.data.batches import require_one_shape
from fw_plugins.data.chunks import (
    Chunk,
    chunks,
    count_of,
    counting_from,
    in_memory,
)
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.evaluation.aim import Aim, mark
from fw_plugins.evaluation.descent import Descent
from fw_plugins.evaluation.driver import drive
from fw_plugins.evaluation.group import Group
from fw_plugins.evaluation.members import Member, check_members, member_stage
from fw_plugins.evaluation.plan import PLANS, Effort, plan_for
from fw_plugins.evaluation.progress import Progress
from fw_plugins.evaluation.radii import Listed, Radii
from fw_plugins.evaluation.reference import reference_stages, unit_radius
from fw_plugins.evaluation.result import Cost, Evaluation, radius_text
from fw_plugins.evaluation.stages import STAGES
from fw_plugins.evaluation.trees import tree_stages
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.model import Model
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import UserModel, as_module, device_of, weights_of
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.threat import Numbers, Threat

# The chunks in flight hold about this many batches of samples, but are never more than the second.
BATCHES_IN_FLIGHT, MOST_IN_FLIGHT = 4, 8

E = TypeVar("E", bound="Ensemble")


class Keeper(Protocol):
    """Where chunks are kept while they run, and when they are done."""

    def restore(self, group: Descent) -> None: ...

    def save(self, groups: list[Group]) -> None: ...

    def finish(self, chunk: Chunk, result: Evaluation) -> None: ...


class _InMemory(dict[int, Evaluation]):
    def restore(self, group: Descent) -> None:
        pass

    def save(self, groups: list[Group]) -> None:
        pass

    def finish(self, chunk: Chunk, result: Evaluation) -> None:
        self[chunk.number] = result


@dataclass(frozen=True, kw_only=True, eq=False)
class Ensemble(Threat):
    smaller_eps: Sequence[float] = ()
    """More radii, in rising order, for a curve."""
    other_norms: Sequence[tuple[Norm, float]] = ()
    """With their radii. A sample is robust only if it withstands these too."""
    aim: Aim = field(default_factory=Aim)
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
        require_choice("effort", self.effort, PLANS)
        require_choice("precision", self.precision, PRECISIONS)
        require_count("seed", self.seed, 0)
        for name in ("progress", "keep_modes"):
            require_flag(name, getattr(self, name))
        for name in ("batch_size", "chunk_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for norm, eps in (*self.other_norms, *((self.norm, eps) for eps in self.smaller_eps)):
            self._threat(eps, norm)
        check_members(self.members, self, self.variant)
        if self.effort == "reference" and not self.aim.is_plain:
            raise InputError('AutoAttack knows no targets, top_k or reject. Use effort="thorough".')

    @classmethod
    def over(cls: type[E], eps: Numbers | Mapping[Norm, float], **settings: Any) -> E:
        """``eps`` is one radius, a list of them in any order, or one for each of several norms."""
        aims = {part.name: settings.pop(part.name) for part in fields(Aim) if part.name in settings}
        settings["aim"] = Aim(**aims)
        if isinstance(eps, Mapping):
            if not eps or any(as_tensor("eps", radius).ndim for radius in eps.values()):
                raise InputError(
                    'A union takes one radius for each norm, as {"Linf": 0.03, "L2": 1}.'
                )
            for norm in eps:
                require_choice("norm", norm, REGIONS)
            *others, (norm, eps) = [(name, float(eps[name])) for name in REGIONS if name in eps]  # type: ignore[index, assignment]
            settings |= {"norm": norm, "other_norms": tuple(others)}
        radii = as_tensor("eps", eps)
        if radii.ndim > 1 or radii.numel() == 0:
            raise InputError(f"eps must be a number or a list of numbers, but is {eps!r:.60}.")
        *smaller, largest = radii.unique().tolist()
        return cls(eps=largest, smaller_eps=tuple(smaller), **settings)

    @property
    def radii(self) -> tuple[float, ...]:
        return (*self.smaller_eps, float(as_tensor("eps", self.eps).max()))

    @property
    def variant(self) -> str:
        """What sets this threat apart from a plain ball, in words that go before its norm."""
        words = self.aim.words()
        words += [] if self.scale is None else [f"scale {mark(as_tensor('scale', self.scale))}"]
        union = "".join(f"{norm} {radius_text(eps)} and " for norm, eps in self.other_norms)
        return "".join(f"{word}, " for word in words) + union

    def check_counts(self, samples: int | None, classes: int, sample: Tensor) -> None:
        self.aim.check(samples, classes)
        scale = as_tensor("scale", 1.0 if self.scale is None else self.scale)
        if scale.ndim > sample.ndim and len(scale) not in (1, samples):
            raise InputError(f"scale has {len(scale)} rows. Give it one, or one for each sample.")

    def __call__(self, model: UserModel, data: Any, *, mask: Any = None) -> Evaluation:
        """A mask, or an eps that varies, needs ``data`` to be a pair ``(x, y)``."""
        module, whole = as_module(model), None
        if (pair := in_memory(data)) is not None:
            # All of it is at hand, so all of it is checked before any is attacked.
            whole = Domain(
                replace(self._threat(self.eps), scale=None), pair[0], torch.device("cpu"), mask
            )
            if len(whole.x) == 0:
                return self._described(self._empty(whole.x), model, data)
        loading = loading_options(device_of(module, torch.device("cpu")), workers=0)
        kept, progress = _InMemory(), Progress(count_of(data), shown=self.progress)
        with progress.bar:
            stream = chunks(data, self.chunk_size, seed=self.seed, **loading)
            if (first := next(stream, None)) is None:
                raise NoSamplesError
            with self.probing(module, first.x) as known_model:
                if pair is not None and pair[1] is not None:
                    checked_labels(pair[1], len(pair[1]), known_model.classes)
                self.check_counts(count_of(data), known_model.classes, first.x[0])
                self.run(known_model, chain([first], stream), kept, progress, whole)
        return self._described(Evaluation.join([kept[n] for n in sorted(kept)]), model, data)

    @contextmanager
    def probing(self, module: nn.Module, x: Tensor) -> Iterator[Model]:
        """``x`` is the first inputs of the data."""
        device = device_of(module, x.device)
        with eval_mode(module, keep_modes=self.keep_modes), seeded(self.seed, device):
            default = default_batch_size(x[0], device, in_torch=bool(weights_of(module)))
            model = probe(module, x, self.batch_size or default)
            if model.mixes_samples and model.batch_size > 1:
                raise InputError(
                    "The model's answer for a sample depends on the rest of its batch, so no "
                    "example can be verified. Give BatchNorm running statistics and eval mode, or "
                    "set batch_size=1 if the model is meant to see one sample at a time."
                )
            yield model

    def run(
        self,
        model: Model,
        stream: Iterator[Chunk],
        keeper: Keeper,
        progress: Progress,
        whole: Domain | None = None,
    ) -> None:
        """A chunk's result depends on the seed and on no other chunk, apart from rounding."""
        goal = self.aim.goal(torch.zeros(0, dtype=torch.long, device="cpu"), 0)
        plan = plan_for(self.effort, PRECISIONS[self.precision], goal, randomised=model.randomised)
        stages = [*STAGES, *(member_stage(m, n) for n, m in enumerate(self.members))]
        stages += tree_stages(model)
        stages += reference_stages(model) if self.effort == "reference" else []
        probing = Cost(model.probing_passes)
        if (first := next(stream, None)) is None:
            return
        first_shape = first.x.shape[1:]

        def group_of(chunk: Chunk) -> Group:
            require_one_shape([chunk.x.shape[1:], first_shape])
            with counting_from(chunk.first):
                balls = (*self.other_norms, (self.norm, self.eps))
                domains = [self._domain(model, chunk, eps, whole, norm) for norm, eps in balls]
            group = Descent(
                chunk,
                domains,
                self.aim,
                model,
                plan,
                stages,
                self.seed,
                below=self._below(),
                is_reference=self.effort == "reference",
            )
            if self.effort == "reference":
                unit_radius(domains[-1].around(slice(None)))
            group.costs["clean"] = probing if chunk.number == 0 else Cost()
            keeper.restore(group)
            return group

        def on_look(groups: list[Group]) -> None:
            keeper.save(groups)
            progress.show(groups)

        def on_done(group: Group) -> None:
            result = replace(group.result(self.radii), variant=self.variant)
            keeper.finish(group.chunk, self._amended(result, model, group.chunk))
            progress.finish(group)

        groups = map(group_of, chain([first], stream))
        drive(model, groups, self._in_flight(model, len(first.x)), on_look, on_done)

    def _amended(self, result: Evaluation, model: Model, chunk: Chunk) -> Evaluation:
        """A chunk's result, while its inputs are still at hand."""
        return result

    def _described(self, result: Evaluation, model: UserModel, data: Any) -> Evaluation:
        return result

    def _in_flight(self, model: Model, chunk_size: int) -> int:
        """One at a time keeps a resumed run the same to the last bit.

        A randomised model needs that for its draws, and a CPU gains nothing from fuller calls.
        """
        if model.randomised or (model.device.type == "cpu" and self.batch_size is None):
            return 1
        return min(max(BATCHES_IN_FLIGHT * model.batch_size // chunk_size, 2), MOST_IN_FLIGHT)

    def _below(self) -> Radii:
        return Listed(tuple(self.smaller_eps))

    def _threat(self, eps: Numbers, norm: Norm | None = None) -> Threat:
        settings = {field.name: getattr(self, field.name) for field in fields(Threat)}
        return Threat(**{**settings, "eps": eps, "norm": norm or self.norm})

    def _domain(
        self, model: Model, chunk: Chunk, eps: Numbers, whole: Domain | None, norm: Norm
    ) -> Domain:
        mask, rows = None, slice(chunk.first, chunk.first + len(chunk.x))
        if whole is not None:
            mask = None if whole.mask is None else whole.mask[rows]
            if as_tensor("eps", eps).numel() > 1:
                eps = whole.eps[rows, 0] if whole.eps.shape[1:] == (1,) else whole.eps[rows]
        return Domain(self._threat(eps, norm), chunk.x, model.device, mask, chunk.first)

    def _empty(self, x: Tensor) -> Evaluation:
        labels, scores = x.new_zeros(0, dtype=torch.long), x.new_zeros(0, dtype=torch.float32)
        return Evaluation(
            self.norm,
            self.radii,
            2,
            labels,
            labels,
            labels,
            (),
            x.clone(),
            labels,
            scores,
            scores,
            {},
            Counter(),
            (),
        )
