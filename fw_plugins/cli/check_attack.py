"""``fw-plugins check-attack``: the binarization test."""

from inspect import signature
from typing import Any

from torch import nn

from fw_plugins.attacks.base import Attack
from fw_plugins.checks.binarization import check_attack
from fw_plugins.cli.loading import data_of, model_of, threat_of
from fw_plugins.cli.settings import CheckAttack
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.sources.models import imported


def run(settings: CheckAttack) -> bool:
    """Run the test, print its verdict, and return whether the attack has passed."""
    model = model_of(settings).to(chosen_device(settings.device))
    data = data_of(settings, model)
    threat = threat_of(settings, model, data)
    attack = None if settings.attack is None else _attack(settings.attack, model, threat)
    check = check_attack(
        model,
        data,
        **threat,
        attack=attack,
        n=None,
        seed=settings.seed,
        batch_size=settings.batch_size,
    )
    print(check)
    return check.passed


def _attack(spec: str, model: nn.Module, threat: dict[str, Any]) -> Any:
    """Import an attack. A class of ours or of torchattacks is built with its own defaults."""
    if not all(spec.rpartition(":")):
        raise InputError(f"{spec!r} names no attack. Write torchattacks:PGD, or file.py:function.")
    attack = imported(spec)
    if not isinstance(attack, type):
        return attack
    if issubclass(attack, Attack):
        return attack(**threat)
    takes = signature(attack).parameters
    if "model" in takes and "eps" in takes:
        build: Any = attack
        return build(model, **{name: threat[name] for name in ("eps", "norm") if name in takes})
    raise InputError(
        f"{spec} cannot be built from a model and eps. Write a function attack(model, x, y) that "
        "runs it and returns the examples, and name it as --attack file.py:attack."
    )
