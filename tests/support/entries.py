"""Every way into an attack, behind one signature: (model, x, y, eps, ...) -> examples."""

from functools import partial

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

import fw_plugins
from fw_integrations import art, torchattacks

ART_NORMS = {"Linf": np.inf, "L2": 2, "L1": 1, "L0": 0}


def art_classifier(model, shape, classes=10, **options):
    options = {"clip_values": (0, 1), "device_type": "cpu", **options}
    return PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), tuple(shape), classes, **options)


def _core(kind):
    def attack(model, x, y, eps, **settings):
        return kind(eps=eps, **settings)(model, x, y).adversarial

    return attack


def _evaluate(model, x, y, eps, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, progress=False, **settings).adversarial


def _torchattacks(kind):
    def attack(model, x, y, eps, **settings):
        return kind(model, eps=eps, **settings)(x, y)

    return attack


def _art(kind):
    def attack(model, x, y, eps, norm="Linf", **settings):
        made = kind(art_classifier(model, x.shape[1:]), ART_NORMS.get(norm, norm), eps, **settings)
        return torch.from_numpy(made.generate(x.detach().numpy(), y.numpy()))

    return attack


GRADIENT_ATTACKS = {
    "SFW": _core(fw_plugins.SFW),
    "ASFW": _core(fw_plugins.ASFW),
    "torchattacks.SFW": _torchattacks(torchattacks.SFW),
    "torchattacks.ASFW": _torchattacks(torchattacks.ASFW),
    "art.SFW": _art(art.StochasticFrankWolfe),
    "art.ASFW": _art(art.AutoStochasticFrankWolfe),
}
ENSEMBLES = {
    "evaluate": _evaluate,
    "torchattacks.FWAutoAttack": _torchattacks(torchattacks.FWAutoAttack),
    "art.FrankWolfeAutoAttack": _art(art.FrankWolfeAutoAttack),
}
# Every effort, and every number of steps, reads its input in the same way.
SHORT = {name: {"effort": "quick"} for name in ENSEMBLES} | {
    "ASFW": {"steps": 20},
    "torchattacks.ASFW": {"steps": 20},
    "art.ASFW": {"max_iter": 20},
}
ENTRIES = {
    name: partial(run, **SHORT.get(name, {}))
    for name, run in (GRADIENT_ATTACKS | ENSEMBLES).items()
}
