"""Our attacks as torchattacks classes."""

from fw_plugins.hosts import Exports, require_host

require_host("torchattacks", "torchattacks")

from fw_integrations.torchattacks.attacks import ASFW, SFW
from fw_integrations.torchattacks.ensemble import FWAutoAttack, FWMinimumNorm

EXPORTS: Exports = {"torchattacks": (SFW, ASFW, FWAutoAttack, FWMinimumNorm)}
__all__ = ["ASFW", "SFW", "FWAutoAttack", "FWMinimumNorm"]
