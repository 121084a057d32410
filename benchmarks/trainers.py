"""The trainers that `training.py` compares. Each returns what it cost."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import fw_plugins
from reference import Counted

TRADES_BETA, WEIGHT_PERTURBATION = 6.0, 0.005


def pgd(model, x, y, eps, steps, norm):
    """From a random start. One step is Wong et al.'s fast training, with their step of 1.25 eps."""
    size = (1.25 if steps == 1 else 2.5 / steps) * eps
    x = x.contiguous(memory_format=torch.channels_last)
    low, high = (x - eps).clamp_(0, 1), (x + eps).clamp_(0, 1)

    def projected(point):
        return (point if norm == "Linf" else x + (point - x).renorm(2, 0, eps)).clamp_(low, high)

    point = projected(torch.empty_like(x).uniform_(-eps, eps).add_(x))
    for _ in range(steps):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(model(point), y, reduction="sum"), point)
        direction = gradient.sign_() if norm == "Linf" else normalize(gradient, dim=(1, 2, 3))
        point = projected(point.detach().add(direction, alpha=size))
    return point


def signs_at(model, point, y):
    point = point.contiguous(memory_format=torch.channels_last).requires_grad_()
    return torch.autograd.grad(cross_entropy(model(point), y, reduction="sum"), point)[0].sign_()


def n_fgsm(model, x, y, eps, steps, norm):
    """One step from noise of twice eps, not clipped to the ball (de Jorge et al., 2022)."""
    noisy = torch.empty_like(x).uniform_(-2 * eps, 2 * eps).add_(x).clamp_(0, 1)
    return noisy.add(signs_at(model, noisy.clone(), y), alpha=eps).clamp_(0, 1)


def warm_loop(model, optimizer, scheduler, loader, eps, epochs, norm):
    """One step from each sample's perturbation of the epoch before, and at first from noise."""
    last = torch.empty_like(loader.x).uniform_(-eps, eps)

    def attack(model, x, y, eps, steps, norm):
        moves = last[loader.rows]
        moves += eps * signs_at(model, (x + moves).clamp_(0, 1), y)
        last[loader.rows] = moves.clamp_(-eps, eps)
        return (x + moves).clamp_(0, 1)

    return plain_loop(model, optimizer, scheduler, loader, eps, epochs, 1, norm, attack)


def plain_loop(model, optimizer, scheduler, loader, eps, epochs, steps, norm="Linf", attack=pgd):
    passes = 0
    for _ in range(epochs):
        for x, y in loader:
            examples = attack(model.eval(), x, y, eps, steps, norm) if steps else x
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
        "passes": sum(epoch.passes + epoch.validation_passes for epoch in history),
        "steps": [round(epoch.attack_steps, 1) for epoch in history],
        "events": [event for epoch in history for event in epoch.events],
        "eps_share": history[-1].eps_share,
    }


def art(model, optimizer, scheduler, loader, eps, epochs, norm, recipe):
    """ART's trainer for ``recipe``, with its PGD(10)."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences import trainer as trainers
    from art.estimators.classification import PyTorchClassifier

    x, y, size = loader.x.numpy(), np.eye(10)[loader.y], loader.batch_size
    counted, proxy = Counted(model), Counted(copy.deepcopy(model))

    def classifier(module, optimizer):
        options = {"clip_values": (0, 1), "device_type": "cpu"}
        return PyTorchClassifier(
            module, nn.CrossEntropyLoss(), x.shape[1:], 10, optimizer, **options
        )

    trained, ball = classifier(counted, optimizer), {"eps": eps, "eps_step": eps / 4}
    attack = ProjectedGradientDescent(
        trained, max_iter=10, num_random_init=1, batch_size=size, verbose=False, **ball
    )
    if recipe == "trades":
        trainer = trainers.AdversarialTrainerTRADESPyTorch(trained, attack, TRADES_BETA)
    elif recipe == "awp":
        twin = classifier(proxy, torch.optim.SGD(proxy.parameters(), 0.01))
        trainer = trainers.AdversarialTrainerAWPPyTorch(
            trained, twin, attack, "PGD", WEIGHT_PERTURBATION, TRADES_BETA, warmup=0
        )
    else:
        trainer = trainers.AdversarialTrainerMadryPGD(trained, 1, size, max_iter=10, **ball)
    for _ in range(epochs):
        trainer.fit(x, y, batch_size=size, nb_epochs=1)
        scheduler.step()
    return {"passes": counted.passes + proxy.passes}
