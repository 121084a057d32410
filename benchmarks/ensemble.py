"""The ensemble beside AutoAttack and two cheaper recipes: images standing, passes and seconds."""

import argparse
from contextlib import ExitStack
from statistics import mean
from unittest.mock import patch

import torch
from pyautoattack import AutoAttack

import fw_plugins
from fw_plugins.evaluation import stages
from reference import MODELS, Case, Counted, header, row, timed, zoo


def ours(case, model, seed=0, **settings):
    data = case.x, case.y
    return fw_plugins.evaluate(
        model, data, case.eps, case.norm, seed=seed, progress=False, **settings
    )


def autoattack(case, model, members=None):
    attack = AutoAttack(model, norm=case.norm, eps=case.eps, seed=0, device=case.x.device)
    attack.attacks_to_run = members or attack.attacks_to_run
    return attack.run_standard_evaluation(case.x, case.y, batch_size=250)[0]


def top_three(case, model, steps=20):
    """PGD with a falling step on the lead of each of the three likeliest wrong classes."""
    examples = case.x.clone()
    with torch.no_grad():
        logits = model(case.x)
    standing = logits.argmax(1) == case.y
    for rivals in logits.scatter(1, case.y[:, None], -torch.inf).topk(3).indices.T:
        for rows in standing.nonzero()[:, 0].split(250):
            x, point = case.x[rows], case.x[rows]
            for step in range(steps + 1):
                logits = model(point.requires_grad_())
                fell = logits.argmax(1) != case.y[rows]
                examples[rows[fell]], standing[rows[fell]] = point.detach()[fell], False
                if step == steps:
                    break
                lead = logits.gather(1, rivals[rows, None]) - logits.gather(1, case.y[rows, None])
                (slope,) = torch.autograd.grad(lead.sum(), point)
                point = _pgd_step(case, x, point.detach(), slope, case.eps * (1 - step / steps))
    return examples


def _pgd_step(case, x, point, slope, size):
    if case.norm == "Linf":
        return (point + size * slope.sign()).clamp(x - case.eps, x + case.eps).clamp(0, 1)
    unit = torch.nn.functional.normalize(slope.flatten(1)).view_as(x)
    return (x + (point + size * unit - x).renorm(2, 0, case.eps)).clamp(0, 1)


def measure(case, attack, **settings):
    """Standing, passes per image and seconds, all counted outside the attack."""
    counted = (zoo().Counted if case.stored else Counted)(case.model).eval()
    found, seconds = timed(attack, case, counted, **settings)
    return (
        case.standing(getattr(found, "adversarial", found)),
        counted.passes / len(case.x),
        seconds,
    )


def against_stored(cases, seeds):
    header(
        "Model", "Images", "AutoAttack", "Ours, by seed", "Its passes", "Ours", "Fewer", "Seconds"
    )
    for name, case in cases:
        standing, passes, seconds = zip(*(measure(case, ours, seed=s) for s in seeds), strict=True)
        if len(case.x) != case.stored["images"]:
            row(
                name,
                len(case.x),
                "",
                ", ".join(map(str, standing)),
                "",
                round(mean(passes)),
                "",
                "",
            )
            continue
        theirs = case.stored_passes() / len(case.x)
        counts = len(case.x), case.stored_standing(), ", ".join(map(str, standing))
        costs = round(theirs), f"{mean(passes):.1f}", f"{theirs / mean(passes):.1f}x"
        row(name, *counts, *costs, f"{mean(seconds):.1f}")


def cell(standing, passes, seconds):
    return f"{standing} / {passes:,.0f} / {seconds:.1f}"


def side_by_side(cases, seeds):
    header("Model", "Images", "Ours", "AutoAttack", "APGD-CE and APGD-T", "Top 3, 20 steps")
    for name, case in cases:
        found = measure(case, ours), measure(case, autoattack)
        found += measure(case, autoattack, members=["apgd-ce", "apgd-t"]), measure(case, top_three)
        row(name, len(case.x), *(cell(*figures) for figures in found))


def _no_search(*arguments, **options):
    return False


ABLATIONS = {
    "Whole": {},
    "No gap pruning": {"LEAST_SLACK": torch.inf},
    "No restarts": {"polish_best": _no_search, "play_rounds": _no_search},
    "No audit": {
        "audit.in_reach": lambda contest, *_: contest.standing()[:0],
        **dict.fromkeys(("second_opinion", "reversal", "rays"), _no_search),
    },
}


def ablation(cases, seeds):
    header("Model", *ABLATIONS)
    for name, case in cases:
        cells = []
        for changes in ABLATIONS.values():
            with ExitStack() as patches:
                for target, value in changes.items():
                    patches.enter_context(patch(f"{stages.__name__}.{target}", value))
                cells.append("{} / {:.0f}".format(*measure(case, ours)))
        row(name, *cells)


def precisions(cases, seeds):
    header("Model", "The model's own", "bf16", "fp16")
    for name, case in cases:
        counts = (
            [measure(case, ours, seed=seed, precision=precision)[0] for seed in seeds]
            for precision in ("model", "bf16", "fp16")
        )
        row(name, *(", ".join(map(str, standing)) for standing in counts))


class Shapes(torch.nn.Module):
    """Notes each call's batch size, layout and number of backward passes."""

    def __init__(self, model):
        super().__init__()
        self.model, self.calls = model, []

    def forward(self, x):
        logits, backwards = self.model(x), []
        self.calls.append((len(x), x.is_contiguous(), backwards))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: backwards.append(None))
        return logits


def bare_passes(case, calls):
    inputs = {True: case.x, False: case.x.contiguous(memory_format=torch.channels_last)}
    for size, is_contiguous, backwards in calls:
        x = inputs[is_contiguous][:size].detach().requires_grad_(bool(backwards))
        logits = case.model(x)
        for left in reversed(range(len(backwards))):
            torch.autograd.grad(logits, x, torch.ones_like(logits), retain_graph=left > 0)


def overhead(cases, seeds):
    header("Model", "Ours, seconds", "The bare model on the same batches", "Ratio")
    for name, case in cases:
        case.model.requires_grad_(False)
        times = []
        for seed in seeds:
            shapes = Shapes(case.model)
            times.append(
                [timed(ours, case, shapes, seed)[1], timed(bare_passes, case, shapes.calls)[1]]
            )
        whole, bare = torch.tensor(times).mean(0).tolist()
        row(name, f"{whole:.1f}", f"{bare:.1f}", f"{whole / bare:.2f}")


TABLES = {
    "stored": against_stored,
    "rivals": side_by_side,
    "ablation": ablation,
    "precision": precisions,
    "overhead": overhead,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--images", type=int, help="by default, those of the stored run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    cases = ((name, Case.load(name, args.images, args.device)) for name in args.models)
    TABLES[args.table](cases, range(args.seeds))


if __name__ == "__main__":
    main()
