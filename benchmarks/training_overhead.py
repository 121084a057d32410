"""The time of `fit` at three fixed steps, over that of a plain PGD(3) loop with the same passes.

The two take turns on cifar_cnn, and each counts with its fastest turn, in CPU time.
"""

import argparse
import time

import torch
from torch.nn.functional import cross_entropy

import fw_plugins
from reference import zoo

STEPS, BATCH_SIZE = 3, 64


def plain_loop(model, optimizer, batches, eps):
    for x, y in batches:
        model.eval()
        point = x
        for _ in range(STEPS):
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(cross_entropy(model(point), y), point)
            point = point.detach() + 2.5 * eps / STEPS * gradient.sign()
            point = (x + (point - x).clamp(-eps, eps)).clamp(0, 1)
        optimizer.zero_grad()
        cross_entropy(model.train()(point), y).backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()

    model, card = zoo().load_model("cifar_cnn")
    x, y = zoo().load_data("cifar10", 30 * BATCH_SIZE)
    batches = 2 * list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))
    optimizer = torch.optim.SGD(model.requires_grad_().train().parameters(), 1e-3, 0.9)
    budget = fw_plugins.budgets.Fixed(STEPS)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=card["eps"], budget=budget)
    rivals = {
        "plain loop": lambda: plain_loop(model, optimizer, batches, card["eps"]),
        "fit": lambda: trainer.fit(batches, 1, progress=False),
    }
    seconds = {name: [] for name in rivals}
    for _ in range(args.turns):
        for name, work in rivals.items():
            began = time.process_time()
            work()
            seconds[name].append(time.process_time() - began)
    plain, ours = (1000 * min(turns) / len(batches) for turns in seconds.values())
    print(f"A batch takes {plain:.1f} ms in the plain loop, {ours:.1f} in fit: {ours / plain:.2f}x")


if __name__ == "__main__":
    main()
