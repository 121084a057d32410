"""The settings of an evaluation whose figure will be reported, checked once against the data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from inspect import isroutine
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from fw_plugins.core.checks import as_tensor, require_count, require_flag
from fw_plugins.core.regions import Norm
from fw_plugins.data.dataset import Chunk, Dataset
from fw_plugins.errors import InputError
from fw_plugins.evaluation.baselines import require_autoattack, with_autoattack, with_baselines
from fw_plugins.evaluation.classification import GivenClassNames, names_by_label, require_names_for
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.external import autoattack_radius, name_of
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.smallest_perturbation import auto_radii
from fw_plugins.evaluation.source import RunRecord
from fw_plugins.evaluation.verdicts import BASELINES
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import Typed

Eps = Numbers | Mapping[Norm, float] | Literal["auto"]

# The settings that a run folder records by name. It takes a fingerprint of any that is neither here
# nor incidental, so a new setting needs no entry and can never be overlooked.
RECORDED = {"threat", "norm", "eps", "smaller_eps", "other_norms", "bounds", "normalization"}
RECORDED |= {"levels", "scale", "targets", "top_k", "reject", "effort", "seed"}
RECORDED |= {"task", "precision", "chunk_size", "members", "surrogate"}
# The settings on which no stored verdict depends.
INCIDENTAL = {"batch_size", "progress", "keep_modes", "cache", "class_names", "eps_texts"}
INCIDENTAL |= {"baselines", "autoattack"}
# The most columns whose scales are spelled out in a sentence.
MOST_LISTED = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportedEnsemble(Ensemble):
    """The ensemble, with the comparisons and the names that a report adds to it.

    Attributes:
        baselines: Whether FGSM and PGD-20 run too, at each radius.
        autoattack: The number of samples on which the real AutoAttack runs too.
        class_names: The names of the classes. None takes those of the data.
        eps_texts: Radii as they were typed, by the ``repr`` of their value.
    """

    baselines: bool = False
    autoattack: int = 0
    class_names: GivenClassNames | None = None
    eps_texts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("baselines", self.baselines)
        require_count("autoattack", self.autoattack, 0)
        if self.baselines and self.variant:
            raise InputError(
                "The baselines know only a plain ball. Leave them out for this threat."
            )
        if self.autoattack:
            require_autoattack(self)

    @classmethod
    def checked(
        cls, model: UserModel, data: Dataset, eps: Eps, **settings: Any
    ) -> "ReportedEnsemble":
        """Return the ensemble for the arguments of ``evaluate``, in the terms of the data.

        Raises:
            InputError: If a setting is wrong, or could mean two things.
        """
        data.require_labels()
        settings["bounds"] = data.bounds(settings.get("bounds", "data"))
        settings["scale"] = data.scale(settings.get("scale"))
        settings["constraints"] = data.constraints(settings.get("constraints"))
        if isinstance(eps, str) and eps == "auto":
            if cls.over(0.0, **settings | {"task": None}).variant:
                raise InputError(
                    'eps="auto" knows only a plain ball. List the radii for this threat.'
                )
            eps = auto_radii(model, data, settings)
        if not isinstance(eps, Mapping):
            _require_radii(data, eps)
        ensemble = cls.over(eps, eps_texts=_typed_radii(eps), **settings)
        _require_whole_levels(ensemble)
        if not ensemble.other_norms:
            ensemble.threat.require_room()
        return ensemble

    def with_radii(self, radii: Sequence[float]) -> "ReportedEnsemble":
        """Return the same settings at other radii, given in rising order."""
        threat = replace(self.threat, eps=radii[-1])
        return replace(self, threat=threat, smaller_eps=tuple(radii[:-1]))

    @contextmanager
    def probing(self, module: nn.Module, x: Tensor, y: Tensor | None = None) -> Iterator[Model]:
        """Probe the model, and refuse what does not fit it or the first inputs, ``x``."""
        with super().probing(module, x, y) as model:
            if self.class_names is not None:
                require_names_for(model.classes, self.class_names)
            if self.effort == "reference" or self.autoattack:
                autoattack_radius(self.threat.around(x[:1], x.device))
            yield model

    # The comparisons

    def would_amend(self, result: Evaluation, first: int) -> bool:
        """Return whether a chunk that begins at sample ``first`` lacks a comparison."""
        compared = len(result.autoattack or ())
        lacks_baselines = self.baselines and len(result.baselines) < len(BASELINES)
        return lacks_baselines or compared < min(self.autoattack - first, len(result))

    def amend(self, result: Evaluation, model: Model, chunk: Chunk) -> Evaluation:
        """Return a chunk's result with the comparisons that it lacks. Their examples count."""
        if self.autoattack:
            result = with_autoattack(result, self, model, chunk, self.autoattack)
        return with_baselines(result, self, model, chunk) if self.baselines else result

    def _amended(self, result: Evaluation, model: Model, chunk: Chunk) -> Evaluation:
        rows = range(chunk.first, chunk.first + len(result))
        return self.amend(result, model, chunk).with_inputs(chunk.x, list(map(str, rows)))

    # What a result and a run folder record

    def identity(self) -> dict[str, Any]:
        """Return the settings that the figures depend on, as plain values."""
        threat = self.threat
        return {
            "eps": list(self.radii),
            "norm": threat.norm,
            "effort": self.effort,
            "seed": int(self.seed),
            "levels": None if threat.levels is None else int(threat.levels),
            "precision": self.precision,
            "other norms": self.other_norms or None,
            "threat": self.variant or None,
            **threat.scales(),
        }

    def helpers(self) -> list[object]:
        """Return the user's functions that take part in the search, but not in the verdicts."""
        return [self.surrogate, *filter(isroutine, self.members)]

    def other_settings(self) -> dict[str, object]:
        """Return each setting that is not at its default, and that no other method records."""
        return {
            part.name: getattr(owner, part.name)
            for owner in (self, self.threat, self.task)
            for part in fields(owner)
            if part.name not in RECORDED | INCIDENTAL
            and getattr(owner, part.name) is not part.default
        }

    def setup(self, data: Dataset, samples: int, about: Mapping[str, str]) -> RunRecord:
        """Return the record of an evaluation of so many ``samples`` of ``data``."""
        names = names_by_label(data.class_names if self.class_names is None else self.class_names)
        identity = {"kind": "evaluation", "samples": samples, **self.identity()}
        identity["members"] = [name_of(member) for member in self.members]
        scales, facts = {}, {}
        if data.columns or self.threat.constraints is not None:
            from fw_plugins.tables import constraint_facts, scales_by_name

            scales = scales_by_name(self.threat)
            facts = constraint_facts(self.threat) if self.threat.constraints else {}
        return RunRecord(
            identity=identity,
            about={**data.about, **facts, **about},
            class_names=names,
            eps_texts=self.eps_texts,
            goal_words=self.task.describe(lambda label: names.get(str(label), str(label))),
            scale_words=_scale_words(self.threat.scale, scales),
            scales={str(name): float(scale) for name, scale in scales.items()},
            columns=data.schema()["columns"],
        )


def _scale_words(scale: Numbers | None, by_name: Mapping[str, float]) -> str:
    """Return the scales in a few words, or nothing if the features have none."""
    if scale is None:
        return ""
    values = as_tensor("scale", list(by_name.values()) or scale).flatten()
    free = values[values > 0]
    if not len(free):
        return "no number may change"
    if by_name and len(free) <= MOST_LISTED:
        words = ", ".join(f"{name} {size:g}" for name, size in by_name.items() if size)
    else:
        low, high = float(free.min()), float(free.max())
        words = f"{low:g}" if low == high else f"from {low:g} to {high:g}"
    if len(free) == len(values):
        return words
    if by_name:
        return f"{words}; the other columns of numbers are frozen"
    return f"{words}; the other {1 - len(free) / len(values):.1%} of the features are frozen"


def _typed_radii(eps: object) -> dict[str, str]:
    radii = eps.values() if isinstance(eps, Mapping) else eps if isinstance(eps, tuple) else ()
    return {repr(radius): str(radius) for radius in radii if isinstance(radius, Typed)}


def _require_whole_levels(ensemble: Ensemble) -> None:
    """Refuse a box that ends between two levels, whose figure would be that of a smaller eps."""
    threat = ensemble.threat
    if threat.levels is None or not threat.kind.is_box:
        return
    low, high = threat.limits()
    width, intervals = float((high - low).max()), threat.levels - 1
    scales = as_tensor("scale", 1.0 if threat.scale is None else threat.scale).unique().tolist()
    for eps in (radius * scale for radius in ensemble.radii for scale in scales):
        levels = eps / width * intervals
        if abs(levels - round(levels)) > 1e-4:
            whole = (f"{(int(levels) + more) * width:g}/{intervals}" for more in (0, 1))
            raise InputError(
                f"eps={eps:g} is {levels:.2f} levels, but an example can only move by whole "
                f"levels. Write eps as {' or '.join(whole)}, or leave levels out."
            )


def _require_radii(data: Dataset, eps: Numbers) -> None:
    """Refuse a list of radii that could as well mean one for each channel, feature or sample."""
    radii = as_tensor("eps", eps)
    if radii.ndim != 1 or len(radii) < 2 or (shape := data.sample_shape()) is None:
        return
    is_array = isinstance(eps, Tensor | np.ndarray)
    is_curve = not is_array and bool((radii.diff() > 0).all() or (radii.diff() < 0).all())
    sizes = {shape[0], shape.numel(), *((data.count, shape[-1]) if is_array else ())}
    if len(radii) in sizes and not is_curve:
        raise InputError(
            f"eps has {len(radii)} values and the inputs have shape {(data.count, *shape)}, so it "
            "could mean one for each channel, feature or sample. For that, pass one eps and "
            "scale=. For a curve, pass the radii as a Python list in rising order."
        )
