"""The smallest perturbations against adv-lib's attacks, and a curve against separate evaluations.

adv-lib is no dependency of this project:

    pip install --no-deps adv-lib
    python benchmarks/minimum_norm.py optimality
    python benchmarks/minimum_norm.py curve
"""

import argparse
import sys
import types
from functools import partial

import torch

import fw_plugins
from reference import Case, Counted, header, row

ORDER = {"Linf": torch.inf, "L2": 2, "L1": 1}
# AttackBench allows 2,000 passes, and a step takes two.
STEPS = 1000


def peers(norm):
    """adv-lib's attacks for one norm, with the step sizes that its own examples use."""
    # adv-lib imports visdom for plots that these attacks never draw.
    sys.modules.setdefault("visdom", types.ModuleType("visdom"))
    from adv_lib.attacks import alma, fmn, pdpgd

    attacks = {
        "FMN": partial(fmn, norm=ORDER[norm], steps=STEPS, α_init=10 if norm == "Linf" else 1),
        "PDPGD": partial(pdpgd, norm=ORDER[norm], num_steps=STEPS),
    }
    if norm != "Linf":  # ALMA has no form for Linf
        first_step = {"L2": 0.1, "L1": 0.5}[norm]
        attacks["ALMA"] = partial(
            alma, distance=norm.lower(), num_steps=STEPS, init_lr_distance=first_step
        )
    return attacks


def ours(model, x, y, norm, effort):
    found = fw_plugins.smallest_perturbation(model, (x, y), norm, effort, progress=False)
    return found.adversarial


def measure(attack, model, x, y, norm):
    """Each image's distance, measured here, and the passes per image. A failure is infinite."""
    counted = Counted(model).eval()
    examples = attack(counted, x, y).detach().clamp(0, 1)
    # The peers end on the boundary itself, so a tie within rounding counts for everyone.
    logits = model(examples)
    leads = (logits - logits.gather(1, y[:, None])).scatter(1, y[:, None], -torch.inf)
    distance = (examples - x).flatten(1).norm(ORDER[norm], dim=1)
    return distance.where(leads.amax(1) > -1e-5, torch.inf), counted.passes // len(x)


def optimality(distance, best):
    """AttackBench's score (Cinà et al., 2025): 1 if no attack found a nearer example."""
    farthest = best[best.isfinite()].max()
    return float((farthest - distance).clamp_min(0).sum() / (farthest - best).clamp_min(0).sum())


def correct_images(name, first, count):
    case = Case.load(name, count, first=first)
    case.model.requires_grad_(False)  # or the peers would pay for the weights' gradients
    correct = case.model(case.x).argmax(1) == case.y
    return case.model, case.x[correct], case.y[correct]


def compare(options):
    names = "standard", "quick", "FMN", "PDPGD", "ALMA"
    header("Model", "Images", "Norm", *names)
    for name in options.models or ("cifar_l2", "mnist_fast", "mnist_trades"):
        model, x, y = correct_images(name, options.first, options.images or 24)
        for norm in options.norms:
            attacks = {effort: partial(ours, norm=norm, effort=effort) for effort in names[:2]}
            found = {
                key: measure(attack, model, x, y, norm)
                for key, attack in (attacks | peers(norm)).items()
            }
            best = torch.stack([distance for distance, _ in found.values()]).amin(0)
            cells = {
                key: f"{optimality(distance, best):.3f} ({passes:,})"
                for key, (distance, passes) in found.items()
            }
            row(name, len(x), norm, *(cells.get(key, "") for key in names))


def curve(options):
    header("Model", "Way", "Unbroken at each radius", "Passes per image")
    for name in options.models or ("cifar_resnet",):
        case = Case.load(name, options.images or 200)
        radii = [(options.largest or 8 / 255) * step / 12 for step in range(1, 13)]
        run = partial(fw_plugins.evaluate, case.model, (case.x, case.y), progress=False)
        for way, lists in ("one list", [radii]), ("separately", radii):
            results = [run(eps, case.norm) for eps in lists]
            counts = [round(s * len(case.x)) for r in results for s in r.curve.values()]
            row(name, way, counts, sum(result.passes for result in results) // len(case.x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=("optimality", "curve"))
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--norms", nargs="+", choices=ORDER, default=list(ORDER))
    parser.add_argument("--images", type=int)
    parser.add_argument("--first", type=int, default=100, help="the position of the first image")
    parser.add_argument("--largest", type=float, help="the curve's largest radius")
    options = parser.parse_args()
    {"optimality": compare, "curve": curve}[options.table](options)
