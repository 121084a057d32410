"""Robust accuracy against cost, for our training, plain PGD training and ART's trainers.

With one seed, every method trains the same network from the same weights, with the same optimizer
and schedule. Seconds are the process's CPU time, so run it with OMP_NUM_THREADS=1.
"""

import argparse
import json
import tarfile
import time
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from PIL import Image
from torch import nn

import fw_plugins
from reference import SHARED, header, row, zoo
from trainers import WEIGHT_PERTURBATION, art, n_fgsm, ours, plain_loop, warm_loop

BATCH = 128


@cache
def cifar10(folder=Path("runs/training")):
    """The training images, which are decoded once into ``folder``, and the test images."""
    path = folder / "cifar10.pt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(decoded_cifar10(), path)
    x, y = torch.load(path)
    return (x / 255, y), zoo().load_data("cifar10")


def decoded_cifar10():
    images, names = [], []
    with tarfile.open(SHARED / "data" / "cifar10_jpeg.tar.xz") as archive:
        for member in archive:
            if "/train/" in member.name and member.isfile():
                images.append(np.asarray(Image.open(archive.extractfile(member))))
                names.append(Path(member.name).parent.name)
    x = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    y = torch.from_numpy(np.unique(names, return_inverse=True)[1])
    return x, y


def network(channels, side):
    layers, widths = [], [channels, 16, 32, 64]
    for before, after, kernel in zip(widths, widths[1:], (4, 4, 3), strict=False):
        layers += [nn.Conv2d(before, after, kernel, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    features = 64 * (-(-side // 8)) ** 2
    head = [nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 10)]
    # Channels-last for all, since our attack would choose it anyway.
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


class Shuffled:
    def __init__(self, x, y, batch_size=BATCH):
        self.x, self.y, self.batch_size = x, y, batch_size

    def __len__(self):
        return -(-len(self.x) // self.batch_size)

    def __iter__(self):
        for rows in torch.randperm(len(self.x), device=self.x.device).split(self.batch_size):
            self.rows = rows
            yield self.x[rows], self.y[rows]


METHODS = {
    "auto": partial(ours, budget="auto"),
    "auto-warm": partial(ours, budget=fw_plugins.budgets.Auto(warm_start=True)),
    "PGD(10)": partial(plain_loop, steps=10),
    "PGD(3)": partial(plain_loop, steps=3),
    "N-FGSM": partial(plain_loop, steps=1, attack=n_fgsm),
    "warm": warm_loop,
    "PGD(1)": partial(plain_loop, steps=1),
    "Adapt-E": partial(ours, budget="adapt-e"),
    "Adapt-P": partial(ours, budget="adapt-p"),
    "halving": partial(ours, budget="halving"),
    "FW(10)": partial(ours, budget="fixed"),
    "FW(1)": partial(ours, budget=fw_plugins.budgets.Fixed(1)),
    "TRADES": partial(ours, objective="trades"),
    "AWP": partial(ours, weight_perturbation=WEIGHT_PERTURBATION),
    "ART-PGD": partial(art, recipe="pgd"),
    "ART-TRADES": partial(art, recipe="trades"),
    "ART-AWP": partial(art, recipe="awp"),
}
LINF_ONLY = ("Adapt-E", "Adapt-P", "halving", "N-FGSM", "warm")
TASKS = {
    "cifar-8": ("Linf", 8 / 255),
    "cifar-16": ("Linf", 16 / 255),
    "cifar-l2": ("L2", 0.5),
    "mnist": ("Linf", 0.3),
}
SMALL_BATCH = 64


def train(method, model, loader, epochs, eps, norm):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    began = time.process_time()
    cost = method(model, optimizer, scheduler, loader, eps, epochs, norm=norm)
    return cost | {"seconds": time.process_time() - began}


def start_on_mnist(seed, folder):
    """From scratch. The 10,000 test images are split."""
    data = zoo().load_data("mnist", 8000), zoo().load_data("mnist", 2000, start=8000)
    return network(1, 28), *data, 5


def start_on_cifar10(seed, folder):
    """As in the training paper, a standard model is fine-tuned."""
    ((x, y), test), model, path = cifar10(folder), network(3, 32), folder / f"standard {seed}.pt"
    rows = torch.randperm(len(x))[:5120]
    if not path.exists():
        train(partial(plain_loop, steps=0), model, Shuffled(x, y), 2, 0, "Linf")
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model, (x[rows], y[rows]), test, 4


def run(task, method, seed, folder):
    (norm, eps), start = TASKS[task], start_on_mnist if task == "mnist" else start_on_cifar10
    torch.manual_seed(seed)
    model, data, test, epochs = start(seed, folder)
    torch.manual_seed(seed)
    np.random.seed(seed)
    cost = train(METHODS[method], model, Shuffled(*data, SMALL_BATCH), epochs, eps, norm)
    result = fw_plugins.evaluate(model, test, eps, norm, effort="quick", progress=False)
    return {"clean": result.clean_accuracy, "robust": result.robust_accuracy, **cost}


def measured(task, method, seed, folder):
    path = folder / f"{task} {method} {seed}.json"
    if not path.exists():
        path.write_text(json.dumps(run(task, method, seed, folder)))
    return json.loads(path.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:7])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--results", type=Path, default=Path("runs/training"), help="a run in it is not repeated"
    )
    args = parser.parse_args()

    args.results.mkdir(parents=True, exist_ok=True)
    header("Task", "Method", "Clean", "Robust", "By seed", "Million passes", "Seconds")
    for task, method in product(args.tasks, args.methods):
        if TASKS[task][0] != "Linf" and method in LINF_ONLY:
            continue
        runs = [measured(task, method, seed, args.results) for seed in args.seeds]
        clean, robust, passes, seconds = (
            mean(found[key] for found in runs) for key in ("clean", "robust", "passes", "seconds")
        )
        each = ", ".join(f"{100 * found['robust']:.1f}" for found in runs)
        cost = f"{passes / 1e6:.2f}", round(seconds)
        row(task, method, f"{clean:.1%}", f"{robust:.1%}", each, *cost)


if __name__ == "__main__":
    main()
