"""The settings of an evaluation, as one value that is checked when it is made."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, get_args

import torch
from torch import Tensor

from fw_plugins.core.checks import (
    as_tensor,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from fw_plugins.core.devices import SearchPrecision
from fw_plugins.core.regions.region import Norm, order_of
from fw_plugins.data.dataset import Dataset
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.distances.radii import Bisected, Listed, Radii
from fw_plugins.evaluation.ensemble.outside import Member, autoattack_radius, check_members, name_of
from fw_plugins.evaluation.ensemble.plan import PLANS, Effort
from fw_plugins.evaluation.result.evaluation import TRIES
from fw_plugins.evaluation.result.records import RunRecord, environment
from fw_plugins.evaluation.result.words import ThreatRecord, scales_in_words
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.draws import MOST_DRAWS
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.settings.values import Typed, setting, settings_of
from fw_plugins.tasks.base import Task, mark, mark_of
from fw_plugins.tasks.classification import Classification, task_of

GivenClassNames = Sequence[str] | Mapping[int, str]

# The search over radii passes over a radius of 0, at which a category may still change.
TINY_RADIUS = 1e-15


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluationSettings:
    """All that an evaluation goes by, besides the model and the data. ``evaluate`` describes it.

    A run folder treats a change to the threat or the task as another run. Any other setting says
    for itself what a change means.
    """

    threat: Threat = field(default_factory=Threat)
    """What the attacker may change, at the largest radius."""
    smaller_eps: Sequence[float] = ()
    """More radii, in rising order, for a curve."""
    other_norms: Sequence[tuple[Norm, float]] = ()
    """With their radii. A sample is robust only if it withstands these too."""
    task: Task = field(default_factory=Classification)
    """What the model's output means, and what the attacker wants."""
    finds_distances: bool = False
    """Whether each sample's nearest example is wanted, in place of verdicts at the radii."""
    max_eps: float | None = None
    """How far that search goes. None is as far as the bounds allow."""
    is_reported: bool = False
    """Whether the result keeps what a report needs of the inputs, which takes a digest of each."""
    eps_texts: Mapping[str, str] = field(default_factory=dict)
    """Radii as they were typed, by the ``repr`` of their value."""

    effort: Effort = setting("standard", "the plan that the stages go by")
    seed: int = setting(0, "the seed of every random choice")
    max_passes: int | None = setting(None, "for a sample, on average", on_change="search again")
    draws: int = setting(MOST_DRAWS, "the most for a randomised verdict", on_change="search again")
    precision: SearchPrecision = setting("auto", "that of the searches", on_change="search again")
    compile: bool = setting(False, "whether the searches' model is compiled", on_change="ignore")
    members: Sequence[Member] = setting((), "more attacks, for the samples that are left")
    chunk_size: int | None = setting(None, "the samples in one seeded and audited unit of work")
    surrogate: UserModel | None = setting(
        None, "a differentiable imitation of the model", on_change="search again"
    )
    baselines: bool = setting(False, "whether FGSM and PGD-20 run too", on_change="ignore")
    autoattack: int = setting(0, "the samples that AutoAttack meets too", on_change="ignore")
    class_names: GivenClassNames | None = setting(None, "for the reports", on_change="ignore")
    batch_size: int | None = setting(None, "the samples in one model call", on_change="ignore")
    progress: bool = setting(False, "whether to show a bar", on_change="ignore")
    keep_modes: bool = setting(False, "whether to leave train mode on", on_change="ignore")

    def __post_init__(self) -> None:
        efforts = [name for name in PLANS if not (self.finds_distances and name == "reference")]
        require_choice("effort", self.effort, efforts)
        require_choice("precision", self.precision, get_args(SearchPrecision))
        for name in ("seed", "autoattack"):
            require_count(name, getattr(self, name), 0)
        require_count("draws", self.draws, TRIES + 1)
        for name in ("progress", "keep_modes", "baselines", "compile"):
            require_flag(name, getattr(self, name))
        for name in ("batch_size", "chunk_size", "max_passes"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        # A threat checks its own radius.
        for eps in self.smaller_eps:
            replace(self.threat, eps=eps)
        if self.max_eps is not None:
            require_number("max_eps", self.max_eps, 0)
            replace(self.threat, eps=self.max_eps)
        self.union()

        is_plain_ball = self.threat_record().is_plain_ball
        check_members(self.members, self.threat, is_plain_ball=is_plain_ball)
        if self.effort == "reference" and not self.task.is_plain:
            raise InputError(
                'AutoAttack knows no targets, top_k, reject or task. Use effort="thorough".'
            )
        if self.task.is_graded and (self.other_norms or self.below is not None):
            raise InputError(
                f"In {self.task.name}, no one radius breaks a sample: each radius and norm has a "
                "worst case of its own. Call evaluate once for each, with a folder for each."
            )
        if self.baselines and not is_plain_ball:
            raise InputError(
                "The baselines know only a plain ball. Leave them out for this threat."
            )
        if self.autoattack and not (is_plain_ball and self.threat.levels is None):
            raise InputError(
                "AutoAttack knows only a plain ball: no targets, top_k, reject, task, scale, "
                "levels or union of norms. Leave out autoattack for this threat."
            )

    @classmethod
    def of(cls, **settings: Any) -> "EvaluationSettings":
        """Return the settings for flat keywords, among which are a threat's and a classifier's."""

        def take(kind: type) -> dict[str, Any]:
            return {
                one.name: settings.pop(one.name) for one in fields(kind) if one.name in settings
            }

        task = task_of(settings.pop("task", None), **take(Classification))
        return cls(threat=Threat(**take(Threat)), task=task, **settings)

    @classmethod
    def over(cls, eps: Numbers | Mapping[Norm, float], **settings: Any) -> "EvaluationSettings":
        """Return the settings for a figure, a curve or a union of norms.

        Args:
            eps: One radius, a list of radii in any order, or a radius for each of several norms.
            **settings: The other settings, as for ``of``.
        """
        typed = eps.values() if isinstance(eps, Mapping) else eps if isinstance(eps, tuple) else ()
        settings["eps_texts"] = {repr(one): str(one) for one in typed if isinstance(one, Typed)}
        if isinstance(eps, Mapping):
            if not eps or any(as_tensor("eps", radius).ndim for radius in eps.values()):
                raise InputError(
                    'A union takes one radius for each norm, as {"Linf": 0.03, "L2": 1}.'
                )
            names = sorted(eps, key=lambda name: (order_of(name), name))
            *others, (norm, eps) = [(name, float(eps[name])) for name in names]
            settings |= {"norm": norm, "other_norms": tuple(others)}
        radii = as_tensor("eps", eps)
        if radii.ndim > 1 or radii.numel() == 0:
            raise InputError(f"eps must be a number or a list of numbers, but is {eps!r:.60}.")
        *smaller, largest = radii.unique().tolist()
        return cls.of(eps=largest, smaller_eps=tuple(smaller), **settings)

    @property
    def radii(self) -> tuple[float, ...]:
        """The radii of the result, in rising order."""
        return (*self.smaller_eps, float(as_tensor("eps", self.threat.eps).max()))

    @property
    def below(self) -> Radii | None:
        """The radii of interest below the largest, if there are any."""
        if self.finds_distances:
            return Bisected(self.threat.kind)
        least = TINY_RADIUS if getattr(self.threat.constraints, "category_changes", 0) else 0.0
        radii = tuple(max(eps, least) for eps in self.smaller_eps)
        return Listed(radii) if radii else None

    def union(self) -> list[Threat]:
        """Return each threat that a robust sample must withstand."""
        others = [replace(self.threat, norm=norm, eps=eps) for norm, eps in self.other_norms]
        return [*others, self.threat]

    def with_radii(self, radii: Sequence[float]) -> "EvaluationSettings":
        """Return the same settings at other radii, given in rising order."""
        threat = replace(self.threat, eps=radii[-1])
        return replace(self, threat=threat, smaller_eps=tuple(radii[:-1]))

    def require_fit(self, model: Model, x: Tensor, samples: int | None) -> None:
        """Refuse settings that do not fit the model, the first inputs or the number of samples."""
        if self.class_names is not None:
            _require_names_for(model.classes, self.class_names)
        self.task.check(samples, model)
        scale = as_tensor("scale", 1.0 if self.threat.scale is None else self.threat.scale)
        if scale.ndim >= x.ndim and len(scale) not in (1, samples):
            raise InputError(f"scale has {len(scale)} rows. Give it one, or one for each sample.")
        if self.effort == "reference" or self.autoattack:
            autoattack_radius(replace(self.threat, eps=self.radii[-1]).around(x[:1], x.device))

    def threat_record(self, class_names: Mapping[str, str] | None = None) -> ThreatRecord:
        """Return the threat and the goal in plain values, given each class's name by its label."""
        threat, names = self.threat, class_names or {}
        limits = threat.constraints.describe() if threat.constraints else ""
        scales = {}
        if hasattr(threat.scale, "by_name"):
            from fw_plugins.tables import scales_by_name

            scales = scales_by_name(threat)
        return ThreatRecord(
            norm=threat.norm,
            other_norms=self.other_norms,
            **threat.scales(),
            goal_marks=self.task.words(),
            scale_mark="" if threat.scale is None else mark(as_tensor("scale", threat.scale)),
            constraints_mark=limits and mark_of(limits),
            goal_words=self.task.describe(lambda label: names.get(str(label), str(label))),
            scale_words=scales_in_words(threat.scale, scales),
            scales={str(name): float(scale) for name, scale in scales.items()},
            eps_texts=self.eps_texts,
        )

    def identity(self) -> dict[str, Any]:
        """Return the settings that the figures depend on, as plain values."""
        threat = self.threat
        return {
            "eps": list(self.radii),
            "norm": threat.norm,
            "levels": None if threat.levels is None else int(threat.levels),
            "other norms": self.other_norms or None,
            "threat": self.threat_record().key[0] or None,
            **threat.scales(),
            **{name: getattr(self, name) for name in settings_of(self, on_change="refuse")},
            "seed": int(self.seed),
            "precision": self.precision,
            "max_passes": self.max_passes,
            "members": [name_of(member) for member in self.members],
        }

    def record(
        self, data: Dataset, samples: int, about: Mapping[str, str], device: torch.device
    ) -> RunRecord:
        """Return the record of an evaluation of so many ``samples`` of ``data``."""
        names = _names_by_label(data.class_names if self.class_names is None else self.class_names)
        facts = {}
        if self.threat.constraints is not None:
            from fw_plugins.tables import constraint_facts

            facts = constraint_facts(self.threat)
        return RunRecord(
            threat=self.threat_record(names),
            identity={"kind": "evaluation", "samples": samples, **self.identity()},
            about={**data.about, **facts, **about},
            class_names=names,
            columns=data.schema()["columns"],
            **environment(device),
        )


def _names_by_label(names: Any) -> dict[str, str]:
    """Return class names as ``run.json`` holds them, from a list or from a dict by label."""
    if isinstance(names, str | set) or not isinstance(names, Collection):
        raise InputTypeError(
            f"class_names is {names!r:.60}. Pass a list of names in the order of the model's "
            "outputs, or a dict from label to name."
        )
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {str(label): str(name) for label, name in pairs}


def _require_names_for(classes: int, names: GivenClassNames) -> None:
    """Raise an ``InputError`` unless ``names`` fits a model with so many classes."""
    count = len(_names_by_label(names))
    if not isinstance(names, Mapping):
        if count != classes:
            raise InputError(
                f"class_names has {count} names, but the model has {classes} classes. Give one "
                "for each, or a dict from label to name."
            )
    elif not all(isinstance(label, Integral) and 0 <= label < classes for label in names):
        raise InputError(
            f"The keys of class_names must be labels from 0 to {classes - 1}, and its values the "
            f"names, but it is {names!r:.60}."
        )
