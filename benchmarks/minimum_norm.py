"""The smallest perturbations against FAB's and FMN's, and a curve against separate evaluations.

FMN is foolbox's, which is no dependency of this project. Put it in a folder of its own:

    pip install --no-deps --target /tmp/foolbox foolbox eagerpy gitpython gitdb smmap
    PYTHONPATH=/tmp/foolbox python benchmarks/minimum_norm.py distances
    python benchmarks/minimum_norm.py curve
"""

import argparse
from functools import partial

import torch

import fw_plugins
from reference import Case, Counted, header, row, timed

ORDER = {"Linf": torch.inf, "L2": 2, "L1": 1}
IMAGES = {"cifar_resnet": 64, "cifar_l2": 64, "mnist_trades": 24}


def fab(model, x, y, norm):
    import torchattacks

    return torchattacks.FAB(model, norm, eps=float(x[0].numel()), steps=100)(x, y)


def fmn(model, x, y, norm, steps):
    import foolbox

    attack = getattr(foolbox.attacks, f"{norm.replace('inf', 'Inf')}FMNAttack")(steps=steps)
    return attack.run(foolbox.PyTorchModel(model, (0, 1), device=x.device), x, y)


def ours(model, x, y, norm, effort):
    found = fw_plugins.smallest_perturbation(model, (x, y), norm, effort, progress=False)
    return found.adversarial


ATTACKS = {
    "FAB": fab,
    "FMN-100": partial(fmn, steps=100),
    "FMN-1000": partial(fmn, steps=1000),
    "quick": partial(ours, effort="quick"),
    "standard": partial(ours, effort="standard"),
}


def distances(options):
    """Of the correctly classified images, and measured here. A failure counts as infinite."""
    header("Model", "Images", "Attack", "Median distance", "Failed", "Passes per image", "Seconds")
    for name in options.models or IMAGES:
        case = Case.load(name, options.images or IMAGES.get(name, 64))
        case.model.requires_grad_(False)  # or the peers would pay for the weights' gradients
        correct, norm = case.model(case.x).argmax(1) == case.y, options.norm or case.norm
        x, y = case.x[correct], case.y[correct]
        for attack in options.attacks:
            counted = Counted(case.model).eval()
            examples, seconds = timed(ATTACKS[attack], counted, x, y, norm)
            # The peers end on the boundary itself, so a tie within rounding counts for everyone.
            logits = case.model(examples.clamp(0, 1)).detach()
            own = logits.gather(1, y[:, None])
            fooled = (logits - own).scatter(1, y[:, None], -torch.inf).amax(1) > -1e-5
            moved = (examples - x).flatten(1).norm(ORDER[norm], dim=1).where(fooled, torch.inf)
            cost = counted.passes // len(x), round(seconds)
            row(name, len(x), attack, f"{moved.median():.5f}", int((~fooled).sum()), *cost)


def curve(options):
    header("Model", "Way", "Standing at each radius", "Passes per image")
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
    parser.add_argument("table", choices=("distances", "curve"))
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--images", type=int)
    parser.add_argument("--norm", choices=ORDER)
    parser.add_argument("--largest", type=float, help="the curve's largest radius")
    options = parser.parse_args()
    {"distances": distances, "curve": curve}[options.table](options)
