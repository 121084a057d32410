"""The ensemble for a figure that will be reported: with baselines, names and its settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import require_flag
from fw_plugins.data.chunks import Chunk
from fw_plugins.errors import InputError
from fw_plugins.evaluation.baselines import with_baselines
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.external import name_of
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.source import ClassNames, by_label, require_names_for
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel
from fw_plugins.version import __version__

RECORDED = ("effort", "seed", "precision")


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportedEnsemble(Ensemble):
    baselines: bool = False
    """Also run FGSM and PGD-20 at each radius."""
    class_names: ClassNames | None = None
    """None takes the data set's own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("baselines", self.baselines)
        if self.baselines and self.variant:
            raise InputError(
                "The baselines know only a plain ball. Leave them out for this threat."
            )

    @contextmanager
    def probing(self, module: nn.Module, x: Tensor) -> Iterator[Model]:
        with super().probing(module, x) as model:
            if self.class_names is not None:
                require_names_for(model.classes, self.class_names)
            yield model

    def _amended(self, result: Evaluation, model: Model, chunk: Chunk) -> Evaluation:
        result = with_baselines(result, self, model, chunk) if self.baselines else result
        rows = map(str, range(chunk.first, chunk.first + len(result)))
        return result.with_inputs(chunk.x, list(rows), {"device": model.device.type})

    def _described(self, result: Evaluation, model: UserModel, data: Any) -> Evaluation:
        dataset = data.dataset if isinstance(data, torch.utils.data.DataLoader) else data
        own = getattr(dataset, "class_names", getattr(dataset, "classes", ()))
        own = own if isinstance(own, list | tuple | dict) else ()
        identity = {"kind": "evaluation", "samples": len(result), "eps": list(result.radii)}
        identity |= {name: _plain(getattr(self, name)) for name in RECORDED}
        identity |= {"norm": self.threat.norm, "levels": _plain(self.threat.levels)}
        identity |= self.threat.scales()
        record = {
            **result.source.record,
            "identity": identity | {"members": [name_of(member) for member in self.members]},
            "about": {**_about(model), **_about(dataset)},
            "class_names": by_label(own if self.class_names is None else self.class_names),
            "versions": {"fw-plugins": __version__, "torch": str(torch.__version__)},
        }
        source = result.source._replace(record=record)
        if callable(name := getattr(data, "name", None)):
            source = source._replace(names=tuple(map(name, range(len(result)))))
        return replace(result, source=source)


def _plain(value: Any) -> Any:
    """JSON takes none of NumPy's numbers."""
    return value.item() if hasattr(value, "item") else value


def _about(owner: object) -> dict[str, str]:
    return about if isinstance(about := getattr(owner, "about", None), dict) else {}
