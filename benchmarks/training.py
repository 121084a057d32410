"""Robust accuracy against cost, for the four step budgets and for PGD training.

Every method trains the same network from the same weights, with the same optimizer and schedule.
"""

import argparse
import json
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

import fw_plugins
from reference import SHARED, header, row, timed, zoo

BATCH = 128


def cifar10():
    images, names = [], []
    with tarfile.open(SHARED / "data" / "cifar10_jpeg.tar.xz") as archive:
        for member in archive:
            if "/train/" in member.name and member.isfile():
                images.append(np.asarray(Image.open(archive.extractfile(member))))
                names.append(Path(member.name).parent.name)
    x = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255
    y = torch.from_numpy(np.unique(names, return_inverse=True)[1])
    return (x, y), zoo().load_data("cifar10")


def mnist():
    """The 10,000 test images, split."""
    return zoo().load_data("mnist", 9000), zoo().load_data("mnist", 1000, start=9000)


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
            yield self.x[rows], self.y[rows]


def pgd(model, x, y, eps, steps):
    """From a random start. One step is Wong et al.'s fast training, with their step of 1.25 eps."""
    size = (1.25 if steps == 1 else 2.5 / steps) * eps
    x = x.contiguous(memory_format=torch.channels_last)
    low, high = (x - eps).clamp_(0, 1), (x + eps).clamp_(0, 1)
    point = torch.empty_like(x).uniform_(-eps, eps).add_(x).clamp_(low, high)
    for _ in range(steps):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(model(point), y, reduction="sum"), point)
        point = point.detach().add(gradient.sign_(), alpha=size).clamp_(low, high)
    return point


def plain_loop(model, optimizer, scheduler, loader, eps, epochs, steps):
    passes = 0
    for _ in range(epochs):
        for x, y in loader:
            examples = pgd(model.eval(), x, y, eps, steps) if steps else x
            optimizer.zero_grad()
            cross_entropy(model.train()(examples), y).backward()
            optimizer.step()
            passes += 2 * (steps + 1) * len(x)
        scheduler.step()
    return {"passes": passes}


def ours(model, optimizer, scheduler, loader, eps, epochs, **settings):
    trainer = fw_plugins.AdversarialTrainer(
        model, optimizer, eps=eps, scheduler=scheduler, **settings
    )
    history = trainer.fit(loader, epochs, progress=False)
    return {
        "passes": sum(epoch.passes for epoch in history),
        "steps": [round(epoch.attack_steps, 1) for epoch in history],
        "distortion": [round(epoch.distortion, 3) for epoch in history],
    }


def art_madry(model, optimizer, scheduler, loader, eps, epochs):
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import PyTorchClassifier

    counted, x, y = zoo().Counted(model), loader.x.numpy(), np.eye(10)[loader.y]
    classifier = PyTorchClassifier(
        counted,
        nn.CrossEntropyLoss(),
        x.shape[1:],
        10,
        optimizer,
        clip_values=(0, 1),
        device_type="cpu",
    )
    trainer = AdversarialTrainerMadryPGD(classifier, 1, BATCH, eps, eps / 4, max_iter=10)
    for _ in range(epochs):
        trainer.fit(x, y)
        scheduler.step()
    return {"passes": counted.passes}


METHODS = {
    "Adapt-E": ours,
    "PGD(10)": partial(plain_loop, steps=10),
    "PGD(3)": partial(plain_loop, steps=3),
    "single step": partial(plain_loop, steps=1),
    "Adapt-P": partial(ours, budget="adapt-p"),
    "halving": partial(ours, budget="halving"),
    "PGD(5)": partial(plain_loop, steps=5),
    "fixed(10)": partial(ours, budget="fixed"),
    "ART": art_madry,
}
SETTINGS = {"cifar10": (cifar10, 8 / 255), "mnist": (mnist, 0.3)}


def run(method, train, test, eps, epochs, seed):
    torch.manual_seed(seed)
    model = network(*train[0].shape[1:3])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    cost, seconds = timed(
        METHODS[method], model, optimizer, scheduler, Shuffled(*train), eps, epochs
    )
    result = fw_plugins.evaluate(model, test, eps, progress=False)
    accuracy = {"clean": result.clean_accuracy, "robust": result.robust_accuracy}
    return {"method": method, "seconds": seconds, **accuracy, **cost}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        place = result["passes"] / 1e6, 100 * result["robust"]
        is_ours = "steps" in result
        axes.plot(*place, "o" if is_ours else "s", color="C0" if is_ours else "C1")
        axes.annotate(result["method"], place, xytext=(6, -3), textcoords="offset points")
    axes.set(xlabel="training passes, millions", ylabel="robust accuracy, %")
    axes.margins(x=0.12, y=0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=SETTINGS, default="cifar10")
    parser.add_argument("--eps", type=float)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--results", type=Path, help="a JSON file: methods in it are not run again")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    load, eps = SETTINGS[args.data]
    train, test = load()
    results = (
        json.loads(args.results.read_bytes()) if args.results and args.results.exists() else {}
    )
    header("Method", "Clean", "Robust", "Passes", "Seconds", "Steps by epoch", "Distortion")
    for method in args.methods:
        if method not in results:
            results[method] = run(method, train, test, args.eps or eps, args.epochs, args.seed)
        if args.results:
            args.results.write_text(json.dumps(results))
        found = results[method]
        accuracy = f"{found['clean']:.2%}", f"{found['robust']:.2%}"
        paths = (found.get(key, "") for key in ("steps", "distortion"))
        row(method, *accuracy, found["passes"], round(found["seconds"]), *paths)
    if args.plot:
        plot([results[method] for method in args.methods], args.plot)


if __name__ == "__main__":
    main()
