"""The step rules that ``SFW(step_rule=...)`` takes."""

from fw_plugins.core.step_rules import (
    Constant,
    Halving,
    Harmonic,
    Linear,
    Power,
    Schedule,
    Stepwise,
)

__all__ = ["Constant", "Halving", "Harmonic", "Linear", "Power", "Schedule", "Stepwise"]
