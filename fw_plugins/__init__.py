"""Frank-Wolfe attacks, evaluation and adversarial training for PyTorch, torchattacks and ART."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fw_plugins import budgets, callbacks, objectives, optim, steps
    from fw_plugins.attacks.asfw import ASFW
    from fw_plugins.attacks.result import AttackResult, GradientWarning
    from fw_plugins.attacks.sfw import SFW
    from fw_plugins.data.named import load_data
    from fw_plugins.diagnostics.diagnosis import diagnose
    from fw_plugins.diagnostics.result import Diagnosis
    from fw_plugins.errors import DivergedError, InputError
    from fw_plugins.evaluation.evaluate import evaluate
    from fw_plugins.evaluation.findings import FindingWarning
    from fw_plugins.evaluation.result import Evaluation
    from fw_plugins.evaluation.smallest_perturbation import (
        SmallestPerturbation,
        smallest_perturbation,
    )
    from fw_plugins.hosts import register
    from fw_plugins.loading.loaded import LoadedModel, ModelRequest, Normalize
    from fw_plugins.loading.models import load_model
    from fw_plugins.pipeline import run_evaluation, save_evaluation
    from fw_plugins.reports.building import compare_runs, write_report
    from fw_plugins.reports.differences import paired_differences
    from fw_plugins.reports.export import export_images
    from fw_plugins.reports.pages import write_diagnosis
    from fw_plugins.runs.chunks import load_evaluation
    from fw_plugins.runs.transfer import transfer
    from fw_plugins.training.trainer import AdversarialTrainer

__version__ = "0.2.0"
__all__ = [
    "ASFW",
    "SFW",
    "AdversarialTrainer",
    "AttackResult",
    "Diagnosis",
    "DivergedError",
    "Evaluation",
    "FindingWarning",
    "GradientWarning",
    "InputError",
    "LoadedModel",
    "ModelRequest",
    "Normalize",
    "SmallestPerturbation",
    "budgets",
    "callbacks",
    "compare_runs",
    "diagnose",
    "evaluate",
    "export_images",
    "load_data",
    "load_evaluation",
    "load_model",
    "objectives",
    "optim",
    "paired_differences",
    "register",
    "run_evaluation",
    "save_evaluation",
    "smallest_perturbation",
    "steps",
    "transfer",
    "write_diagnosis",
    "write_report",
]

# Names load on first use, so that the command line's help does not wait for torch.
_HOMES = {
    "attacks.asfw": ["ASFW"],
    "attacks.result": ["AttackResult", "GradientWarning"],
    "attacks.sfw": ["SFW"],
    "diagnostics.diagnosis": ["diagnose"],
    "diagnostics.result": ["Diagnosis"],
    "errors": ["DivergedError", "InputError"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.findings": ["FindingWarning"],
    "evaluation.smallest_perturbation": ["SmallestPerturbation", "smallest_perturbation"],
    "evaluation.result": ["Evaluation"],
    "runs.chunks": ["load_evaluation"],
    "hosts": ["register"],
    "reports.building": ["compare_runs", "write_report"],
    "reports.differences": ["paired_differences"],
    "reports.export": ["export_images"],
    "runs.transfer": ["transfer"],
    "pipeline": ["run_evaluation", "save_evaluation"],
    "reports.pages": ["write_diagnosis"],
    "data.named": ["load_data"],
    "loading.loaded": ["LoadedModel", "ModelRequest", "Normalize"],
    "loading.models": ["load_model"],
    "training.trainer": ["AdversarialTrainer"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
