"""The ensemble beside AutoAttack and two cheaper recipes: images unbroken, passes and seconds."""

import argparse
from dataclasses import replace
from unittest.mock import patch

import torch
from pyautoattack import AutoAttack

from fw_plugins import evaluate  # now, so that no import is timed
from fw_plugins.evaluation.ensemble.plan import PLANS
from reference import DEEP, MODELS, Case, Counted, header, row, timed, zoo


def ours(case, model, seed=0, **settings):
    data = case.x, case.y
    return evaluate(model, data, case.eps, case.norm, seed=seed, progress=False, **settings)


def autoattack(case, model, members=None):
    attack = AutoAttack(model, norm=case.norm, eps=case.eps, seed=0, device=case.x.device)
    attack.attacks_to_run = members or attack.attacks_to_run
    return attack.run_standard_evaluation(case.x, case.y, batch_size=250)[0]


def top_three(case, model, steps=20):
    """PGD with a falling step on the lead of each of the three likeliest wrong classes."""
    examples = case.x.clone()
    with torch.no_grad():
        logits = model(case.x)
    unbroken = logits.argmax(1) == case.y
    for rivals in logits.scatter(1, case.y[:, None], -torch.inf).topk(3).indices.T:
        for rows in unbroken.nonzero()[:, 0].split(250):
            x, point = case.x[rows], case.x[rows]
            for step in range(steps + 1):
                logits = model(point.requires_grad_())
                fell = logits.argmax(1) != case.y[rows]
                examples[rows[fell]], unbroken[rows[fell]] = point.detach()[fell], False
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
    """Unbroken, passes per image and seconds. Only passes that skip the output are ours to count.

    Those are a replayed CUDA graph's, and a surrogate's that starts at an inner layer.
    """
    counted = Counted(case.model).eval()
    found, seconds = timed(attack, case, counted, **settings)
    passes = max(counted.passes, getattr(found, "passes", 0))
    return case.unbroken(getattr(found, "adversarial", found)), passes / len(case.x), seconds


def against_stored(cases, seeds):
    header("Model", "Images", "AutoAttack", "Ours, by seed", "Its passes", "Ours, by seed", "Fewer")
    for name, case in cases:
        unbroken, passes, _ = zip(*(measure(case, ours, seed=s) for s in seeds), strict=True)
        by_seed = ", ".join(map(str, unbroken)), ", ".join(f"{count:.1f}" for count in passes)
        if name in DEEP or case.first or len(case.x) != case.stored["images"]:
            row(name, len(case.x), "", by_seed[0], "", by_seed[1], "")
            continue
        theirs = case.stored_passes() / len(case.x)
        fewer = f"{theirs / max(passes):.0f}x"
        row(name, len(case.x), case.stored_unbroken(), by_seed[0], round(theirs), by_seed[1], fewer)


def calls(cases, seeds):
    header("Model", "Images", "Model calls at batch size 512, by seed", "Passes per image")
    for name, case in cases:
        counts = [Counted(case.model) for _ in seeds]
        for seed, counted in zip(seeds, counts, strict=True):
            ours(case, counted, seed, batch_size=512)
        passes = max(counted.passes for counted in counts) / len(case.x)
        row(name, len(case.x), ", ".join(str(counted.calls) for counted in counts), f"{passes:.1f}")


def small_sets(cases, seeds):
    """Of the images that a whole run breaks: how many fall when few are evaluated at a time."""
    sizes = 1, 4, 16
    header("Model", "Seed", "Broken", *(f"In sets of {size}" for size in sizes))
    for name, case in cases:
        for seed in seeds:
            whole = ours(case, case.model, seed)
            broken, counts = whole.correct & ~whole.robust, []
            for size in sizes:
                sets = [
                    rows for rows in torch.arange(len(case.x)).split(size) if broken[rows].any()
                ]
                parts = (replace(case, x=case.x[rows], y=case.y[rows]) for rows in sets)
                robust = torch.cat([ours(part, case.model, seed).robust for part in parts])
                counts.append(int((broken[torch.cat(sets)] & ~robust).sum()))
            row(name, seed, int(broken.sum()), *counts)


def cheap_rival(cases, seeds):
    header("Model", "Images", "Top 3, 20 steps")
    for name, case in cases:
        row(name, len(case.x), cell(*measure(case, top_three)))


def cell(unbroken, passes, seconds):
    return f"{unbroken} / {passes:,.0f} / {seconds:.1f}"


def side_by_side(cases, seeds):
    header("Model", "Images", "Ours", "AutoAttack", "APGD-CE and APGD-T", "Top 3, 20 steps")
    for name, case in cases:
        found = measure(case, ours), measure(case, autoattack)
        found += measure(case, autoattack, members=["apgd-ce", "apgd-t"]), measure(case, top_three)
        row(name, len(case.x), *(cell(*figures) for figures in found))


def on_survivors(cases, seeds):
    """What APGD and our own full effort still break, of the images that we leave unbroken."""
    columns = "Unbroken", "Passes per image", "could_fall, in images", "APGD breaks", "Thorough"
    header("Model", "Images", *columns)
    for name, case in cases:
        result = ours(case, case.model)
        left = replace(case, x=case.x[result.robust], y=case.y[result.robust])
        by_apgd = len(left.x) - left.unbroken(autoattack(left, left.model, ["apgd-ce", "apgd-t"]))
        by_thorough = int(ours(left, left.model, effort="thorough").broken.sum())
        passes, bound = result.passes // len(result), round(result.could_fall * len(result))
        row(name, len(result), len(left.x), passes, bound, by_apgd, by_thorough)


ABLATIONS = {
    "Whole": {},
    "No pruning by the gap": {"least_slack": 1e9, "later_slack": 1e9},
    "No widening": {"reach": 0.0, "continuing_reach": 0.0},
    "No later searches": {"reach": 0.0, "continuing_reach": 0.0, "closest": 0}
    | {"closest_to_cross_check": 0, "audited_bound": None},
}


def ablation(cases, seeds):
    header("Model", *ABLATIONS)
    for name, case in cases:
        cells = []
        for changes in ABLATIONS.values():
            with patch.dict(PLANS, standard=replace(PLANS["standard"], **changes)):
                cells.append("{} / {:.0f}".format(*measure(case, ours)))
        row(name, *cells)


def precisions(cases, seeds):
    header("Model", "The model's own", "bf16", "fp16")
    for name, case in cases:
        counts = (
            [measure(case, ours, seed=seed, precision=precision)[0] for seed in seeds]
            for precision in ("model", "bf16", "fp16")
        )
        row(name, *(", ".join(map(str, unbroken)) for unbroken in counts))


def overhead(cases, seeds):
    """Our time over that of the same passes on the bare model. Each counts with its best turn."""
    header("Model", "Forwards", "Backwards", "Seconds", "On the bare model", "Ratio")
    for name, case in cases:
        counted = zoo().Counted(case.model)
        ours(case, counted)
        passes = counted.forwards, counted.backwards
        turns = [(timed(ours, case, case.model)[1], bare_seconds(case, *passes)) for _ in seeds]
        seconds, bare = map(min, zip(*turns, strict=True))
        row(name, *passes, f"{seconds:.2f}", f"{bare:.2f}", f"{seconds / bare:.2f}")


def bare_seconds(case, forwards, backwards, batch_size=128, batches=20):
    x, forward, backward = case.x[:batch_size].clone().requires_grad_(), 0.0, 0.0
    for _ in range(batches):
        logits, seconds = timed(case.model, x)
        forward += seconds
        backward += timed(torch.autograd.grad, logits.sum(), x)[1]
    return (forwards * forward + backwards * backward) / (batches * batch_size)


TABLES = {
    "stored": against_stored,
    "rivals": side_by_side,
    "survivors": on_survivors,
    "top3": cheap_rival,
    "calls": calls,
    "sets": small_sets,
    "ablation": ablation,
    "precision": precisions,
    "overhead": overhead,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--models", nargs="+", default=(*MODELS, *DEEP))
    parser.add_argument("--images", type=int, help="by default, those of the stored run")
    parser.add_argument("--first", type=int, default=0, help="the position of the first image")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    cases = ((name, Case.load(name, args.images, args.device, args.first)) for name in args.models)
    TABLES[args.table](cases, range(args.seeds))


if __name__ == "__main__":
    main()
