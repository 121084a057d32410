"""L0 and the patch, against sigma-zero and against a random search without gradients.

python benchmarks/pixels.py l0 --model mnist_trades --images 40 --eps 4 6 8 12
python benchmarks/pixels.py patch --model cifar_cnn --images 60 --eps 3
python benchmarks/pixels.py distances --model cifar_cnn --images 60

Sigma-zero is adv-lib's. It counts single values, and so spends three for a colour pixel that
changes in all channels. Its examples are judged here by the pixels that they change.
"""

import argparse
import sys
import types

import torch

import fw_plugins
from reference import Case, Counted, header, row

PEER_PASSES = 2000


def pixels_changed(case, examples):
    """Infinity where the model is still right."""
    counts = (examples != case.x).any(1).flatten(1).sum(1).float()
    is_wrong = case.model(case.x).argmax(1) != case.y
    return counts.where(case.model(examples).argmax(1) != case.y, torch.inf).where(~is_wrong, 0)


def sigma_zero(case):
    """Return its distances, and its passes for each image."""
    sys.modules.setdefault("visdom", types.ModuleType("visdom"))  # adv-lib's plots, never drawn
    from adv_lib.attacks import sigma_zero

    counted, examples = Counted(case.model).eval(), case.x.clone()
    right = case.model(case.x).argmax(1) == case.y
    examples[right] = sigma_zero(counted, case.x[right], case.y[right], num_steps=PEER_PASSES // 2)
    return pixels_changed(case, examples.detach()), counted.passes // len(case.x)


@torch.no_grad()
def sparse_rs(case, eps):
    """Sparse-RS for L0 (Croce et al., 2022). Return the unbroken count and the passes."""
    generator, (count, channels) = torch.Generator().manual_seed(0), case.x.shape[:2]
    clean = case.x.flatten(2)
    pixels = torch.rand(count, clean.shape[2], generator=generator).argsort(1)[:, :eps]
    colours = torch.randint(2, (count, channels, eps), generator=generator).float()

    def margins(images, rows):
        logits, labels = case.model(images.view(-1, *case.x.shape[1:])), case.y[rows, None]
        return logits.scatter(1, labels, -torch.inf).amax(1) - logits.gather(1, labels)[:, 0]

    best, passes = torch.full((count,), -torch.inf), count
    best[margins(clean, slice(None)) > 0] = torch.inf
    for step in range(PEER_PASSES):
        if len(rows := (best <= 0).nonzero()[:, 0]) == 0:
            break
        # The share of the pixels that a trial replaces falls from 0.3, down to a single pixel.
        replaced = max(round(0.3 * eps / (1 + step / 100)), 1)
        slots = torch.rand(len(rows), eps, generator=generator).argsort(1)[:, :replaced]
        new = torch.randint(clean.shape[2], slots.shape, generator=generator)
        paint = torch.randint(2, (len(rows), channels, replaced), generator=generator).float()
        tried = pixels[rows].scatter(1, slots, new)
        painted = colours[rows].scatter(2, slots[:, None].expand_as(paint), paint)
        found = margins(clean[rows].scatter(2, tried[:, None].expand_as(painted), painted), rows)
        keeps, passes = found >= best[rows], passes + len(rows)
        kept = rows[keeps]
        pixels[kept], colours[kept], best[kept] = tried[keeps], painted[keeps], found[keeps]
    return int((best <= 0).sum()), passes // count


def ours(case, norm, eps):
    result = fw_plugins.evaluate(case.model, (case.x, case.y), eps, norm=norm, progress=False)
    return int(result.robust.sum()), result.passes // len(case.x)


def l0(case, options):
    header("Attack", "Pixels", "Unbroken", "Passes per image")
    for eps in options.eps if "ours" in options.attacks else ():
        row("evaluate", eps, *ours(case, "L0", eps))
    for eps in options.eps if "sparse-rs" in options.attacks else ():
        row("Sparse-RS", eps, *sparse_rs(case, eps))
    if "sigma-zero" in options.attacks:
        distances, passes = sigma_zero(case)
        for eps in options.eps:
            row("sigma-zero", eps, int((distances > eps).sum()), passes)
        row("sigma-zero", "median", float(distances[distances > 0].median()), passes)


def patch(case, options):
    header("Side", "Unbroken", "Passes per image")
    for eps in options.eps:
        row(eps, *ours(case, "patch", eps))


def distances(case, options):
    header("Median pixels", *(f"Unbroken at {eps}" for eps in options.eps), "Passes per image")
    found = fw_plugins.smallest_perturbation(case.model, (case.x, case.y), "L0", progress=False)
    counts = pixels_changed(case, found.adversarial)
    unbroken = [int((counts > eps).sum()) for eps in options.eps]
    row(float(counts[counts > 0].median()), *unbroken, found.passes // len(case.x))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (l0, patch, distances)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--model", default="mnist_trades")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--first", type=int, default=0, help="the position of the first image")
    parser.add_argument("--eps", type=int, nargs="+", default=[8])
    parser.add_argument("--attacks", nargs="+", default=["ours", "sparse-rs", "sigma-zero"])
    options = parser.parse_args()
    case = Case.load(options.model, options.images, first=options.first)
    case.model.requires_grad_(False)
    tables[options.table](case, options)
