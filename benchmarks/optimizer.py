"""Milliseconds for one step on ResNet-18's parameters, taking turns with SGD."""

import argparse
from statistics import median

import torch
from torchvision.models import resnet18

from fw_plugins.optim import SFW
from reference import header, row, timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    weights = list(resnet18().to(args.device).parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight) / 1000
    optimizers = {
        "SGD with momentum": torch.optim.SGD(weights, 1e-6, 0.9),
        "SFW, L2": SFW(weights, 1e-6),
        "SFW, L2 per tensor": SFW(weights, 1e-6, per_tensor=True),
        "SFW, Linf": SFW(weights, 1e-6, norm="Linf", radius=2),
        "SFW, L1": SFW(weights, 1e-6, norm="L1", radius=1e6),
    }
    rounds = [[timed(optimizer.step)[1] for optimizer in optimizers.values()] for _ in range(50)]
    seconds = [median(times) for times in zip(*rounds, strict=True)]
    header("Optimizer", "Milliseconds", "Against SGD", device=args.device)
    for name, taken in zip(optimizers, seconds, strict=True):
        row(name, f"{1000 * taken:.1f}", f"{taken / seconds[0]:.2f}x")


if __name__ == "__main__":
    main()
