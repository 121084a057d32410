"""Frank-Wolfe attacks, evaluation and adversarial training for PyTorch, torchattacks and ART."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fw_plugins import budgets, optim, steps
    from fw_plugins.attacks.asfw import ASFW
    from fw_plugins.attacks.result import AttackResult, GradientWarning
    from fw_plugins.attacks.sfw import SFW
    from fw_plugins.diagnostics.diagnosis import Diagnosis, diagnose
    from fw_plugins.evaluation.evaluate import evaluate
    from fw_plugins.evaluation.findings import FindingWarning
    from fw_plugins.evaluation.result import Evaluation
    from fw_plugins.hosts import register
    from fw_plugins.sources.datasets import load_data
    from fw_plugins.sources.models import load_model
    from fw_plugins.training.trainer import AdversarialTrainer
    from fw_plugins.training.update import DivergedError

__version__ = "0.1.0"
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
    "budgets",
    "diagnose",
    "evaluate",
    "load_data",
    "load_model",
    "optim",
    "register",
    "steps",
]

# Names load on first use, so that the command line's help does not wait for torch.
_HOMES = {
    "attacks.asfw": ["ASFW"],
    "attacks.result": ["AttackResult", "GradientWarning"],
    "attacks.sfw": ["SFW"],
    "diagnostics.diagnosis": ["Diagnosis", "diagnose"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.findings": ["FindingWarning"],
    "evaluation.result": ["Evaluation"],
    "hosts": ["register"],
    "sources.datasets": ["load_data"],
    "sources.models": ["load_model"],
    "training.trainer": ["AdversarialTrainer"],
    "training.update": ["DivergedError"],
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
