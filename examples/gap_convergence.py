"""The SFW paper's claim: the gap goes to zero only as the rate falls and the batch grows."""

import argparse

import torch
from digits import network, train_set
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy
from torch.utils.data import RandomSampler

from fw_plugins.optim import SFW, GrowingBatchSampler

RADIUS, STAGES = 10.0, 7
# Per stage: the factors on the learning rate and on the batch size.
SCHEDULES = {
    "constant": (1, 1),
    "falling rate": (0.5, 1),
    "growing batch": (1, 2),
    "both": (0.5, 2),
}


def gaps(momentum, decay, growth, epochs_per_stage):
    """The gap over all the data, after each epoch."""
    model, (x, y) = network(), train_set()
    optimizer = SFW(model.parameters(), 0.1, momentum, "L2", RADIUS)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, epochs_per_stage, decay)
    sampler = GrowingBatchSampler(RandomSampler(x), 22, growth, epochs_per_stage)
    for _ in range(STAGES * epochs_per_stage):
        for rows in sampler:
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        yield optimizer.gap()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs-per-stage", type=int, default=40)
parser.add_argument("--plot", default="gap.png")
args = parser.parse_args()

figure = Figure(figsize=(9, 3.6), layout="constrained")
for axes, momentum in zip(figure.subplots(1, 2, sharey=True), (0.0, 0.9), strict=True):
    for name, factors in SCHEDULES.items():
        found = torch.tensor(list(gaps(momentum, *factors, args.epochs_per_stage)))
        means = found.view(STAGES, -1).mean(1)
        print(f"momentum {momentum}, {name:<14}", *(f"{mean:7.4f}" for mean in means))
        axes.semilogy(range(1, STAGES + 1), means, "o-", label=name)
    axes.set(title=f"momentum {momentum}", xlabel=f"stage of {args.epochs_per_stage} epochs")
figure.axes[0].set_ylabel("mean Frank-Wolfe gap")
figure.axes[0].legend()
figure.savefig(args.plot, dpi=100)
