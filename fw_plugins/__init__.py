"""Frank-Wolfe attacks for PyTorch models, also as native classes of torchattacks and ART."""

from importlib.metadata import version

from fw_plugins import steps
from fw_plugins.attacks.asfw import ASFW
from fw_plugins.attacks.result import AttackResult, GradientWarning
from fw_plugins.attacks.sfw import SFW
from fw_plugins.evaluation.evaluate import evaluate
from fw_plugins.evaluation.findings import FindingWarning
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.hosts import register

__version__ = version("fw-plugins")
__all__ = ["ASFW", "SFW", "AttackResult", "Evaluation", "FindingWarning", "GradientWarning", "evaluate", "register", "steps"]
