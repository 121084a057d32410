"""Our attacks and trainer as classes of the Adversarial Robustness Toolbox."""

from fw_plugins.hosts import Exports, require_host

require_host("art", "art.attacks.attack")

from fw_integrations.art.attacks import AutoStochasticFrankWolfe, StochasticFrankWolfe
from fw_integrations.art.ensemble import FrankWolfeAutoAttack, FrankWolfeMinimumNorm
from fw_integrations.art.trainer import AdversarialTrainerFWAdapt

EXPORTS: Exports = {
    "art.attacks.evasion": (
        StochasticFrankWolfe,
        AutoStochasticFrankWolfe,
        FrankWolfeAutoAttack,
        FrankWolfeMinimumNorm,
    ),
    "art.defences.trainer": (AdversarialTrainerFWAdapt,),
}
__all__ = [
    "AdversarialTrainerFWAdapt",
    "AutoStochasticFrankWolfe",
    "FrankWolfeAutoAttack",
    "FrankWolfeMinimumNorm",
    "StochasticFrankWolfe",
]
