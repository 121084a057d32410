"""Our attacks as classes of the Adversarial Robustness Toolbox."""

from fw_plugins.hosts import Exports, require_host

require_host("art", "art.attacks.attack")

from fw_integrations.art.attacks import AutoStochasticFrankWolfe, StochasticFrankWolfe
from fw_integrations.art.ensemble import FrankWolfeAutoAttack

EXPORTS: Exports = {
    "art.attacks.evasion": (StochasticFrankWolfe, AutoStochasticFrankWolfe, FrankWolfeAutoAttack)
}
__all__ = ["AutoStochasticFrankWolfe", "FrankWolfeAutoAttack", "StochasticFrankWolfe"]
