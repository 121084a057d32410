"""Seconds for 100 steps of ASFW and of three libraries' APGD, taking turns in one process."""

import argparse
import warnings

import numpy as np
import torch
import torchattacks
from art.attacks.evasion import AutoProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from pyautoattack.autopgd_base import APGDAttack

from fw_integrations.torchattacks import ASFW
from fw_plugins import GradientWarning
from reference import MODELS, Case, Stopwatch, header, row, timed


def rivals(case, device):
    model, x, y, norm, eps = case.model, case.x, case.y, case.norm, case.eps
    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        x.shape[1:],
        10,
        clip_values=(0, 1),
        device_type="cpu" if device == "cpu" else "gpu",
    )
    order = {"Linf": np.inf, "L2": 2}[norm]
    in_art = AutoProjectedGradientDescent(
        classifier, order, eps, 2 * eps, 100, nb_random_init=1, batch_size=len(x), verbose=False
    )
    return {
        "torchattacks": lambda: torchattacks.APGD(model, norm, eps, steps=100)(x, y),
        "ART": lambda: in_art.generate(x.cpu().numpy(), y.cpu().numpy()),
        "pyautoattack": lambda: APGDAttack(model, 100, norm, eps=eps).perturb(x, y),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore", GradientWarning)

    names = ("torchattacks", "ART", "pyautoattack")
    header("Model", "ASFW", "Outside the model", *names, device=args.device)
    for name in args.models:
        case = Case.load(name, args.images, args.device)
        ours, theirs = [], {rival: [] for rival in names}
        for _ in range(args.repeats):
            watch = Stopwatch(case.model)
            _, seconds = timed(ASFW(watch, case.norm, case.eps), case.x, case.y)
            ours.append((seconds, 1 - watch.seconds / seconds))
            for rival, attack in rivals(case, args.device).items():
                theirs[rival].append(timed(attack)[1])
        seconds, outside = min(ours)
        cells = (f"{min(times):.1f} ({min(times) / seconds:.2f}x)" for times in theirs.values())
        row(name, f"{seconds:.1f}", f"{outside:.0%}", *cells)


if __name__ == "__main__":
    main()
