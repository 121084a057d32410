"""What default settings give from scratch: four epochs on 9,000 images, with Adam and a small CNN.

Fashion-MNIST, which no default was chosen on, is read from the folder of Debian's package
dataset-fashion-mnist, or from --fashion.
"""

import argparse
import gzip
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fw_plugins
from reference import header, row, zoo
from training import Shuffled, cifar10

TASKS = {
    "mnist-0.2": 0.2,
    "mnist-0.3": 0.3,
    "cifar-16": 16 / 255,
    "fashion-0.1": 0.1,
    "fashion-0.2": 0.2,
}
TRAINED, TESTED = 9000, 1000


def network(channels, side):
    first, second = nn.Conv2d(channels, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
    head = [nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, 10)]
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head)


def samples(task, fashion, results):
    count = TRAINED + TESTED
    if task.startswith("mnist"):
        return zoo().load_data("mnist", count)
    if task.startswith("cifar"):
        x, y = cifar10(results)[0]
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:count]
        return x[rows], y[rows]
    x, y = (
        np.frombuffer(gzip.decompress((fashion / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in [("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8)]
    )
    return torch.tensor(x).view(-1, 1, 28, 28) / 255, torch.tensor(y).long()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--eps-ramp", type=float, help="0 gives the full radius from the start")
    parser.add_argument("--effort", default="standard", help="of the evaluation")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--results", type=Path, default=Path("runs/training"), help="for CIFAR-10")
    args = parser.parse_args()

    warnings.simplefilter("ignore", fw_plugins.FindingWarning)  # the table says the same
    header("Task", "Seed", "Clean", "Robust", "Share of eps", "Steps", "Events")
    for task in args.tasks:
        x, y = samples(task, args.fashion, args.results)
        for seed in args.seeds:
            torch.manual_seed(seed)
            model, eps = network(*x.shape[1:3]), TASKS[task]
            optimizer = torch.optim.Adam(model.parameters(), args.lr)
            trainer = fw_plugins.AdversarialTrainer(
                model, optimizer, eps=eps, eps_ramp=args.eps_ramp
            )
            loader = Shuffled(x[:TRAINED], y[:TRAINED], args.batch_size)
            history = trainer.fit(loader, 4, progress=False)
            result = fw_plugins.evaluate(
                model, (x[TRAINED:], y[TRAINED:]), eps, effort=args.effort, progress=False
            )
            shares = result.clean_accuracy, result.robust_accuracy, history[-1].eps_share
            steps = ", ".join(f"{epoch.attack_steps:.1f}" for epoch in history)
            events = sum(len(epoch.events) for epoch in history)
            row(task, seed, *(f"{share:.1%}" for share in shares), steps, events)


if __name__ == "__main__":
    main()
