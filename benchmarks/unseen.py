"""A vision transformer, on which nothing was tuned: trained here, then met by both ensembles."""

import argparse

import torch
from timm.models.vision_transformer import VisionTransformer

import fw_plugins
from ensemble import autoattack, cell, measure, ours
from reference import Case, header, row
from training import Shuffled, cifar10

EPS = 4 / 255


def trained(data, eps, epochs):
    torch.manual_seed(0)
    network = VisionTransformer(
        32, 8, num_classes=10, embed_dim=64, depth=3, num_heads=2, mlp_ratio=2
    )
    model = fw_plugins.LoadedModel(network, normalize=fw_plugins.Normalize([0.5], [0.25]))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, epochs * len(Shuffled(*data)))
    budget = fw_plugins.budgets.Fixed(2)
    trainer = fw_plugins.AdversarialTrainer(
        model, optimizer, eps=eps, budget=budget, scheduler=scheduler
    )
    trainer.fit(Shuffled(*data), epochs, progress=False)
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--images", type=int, default=500)
    args = parser.parse_args()
    train, test = cifar10()
    x, y = (part[: args.images] for part in test)

    case = Case(trained(train, EPS, args.epochs), x, y, "Linf", EPS, {})
    header("Attack", "Standing / passes per image / seconds")
    for seed in range(3):
        row(f"ours, seed {seed}", cell(*measure(case, ours, seed=seed)))
    row("AutoAttack", cell(*measure(case, autoattack)))


if __name__ == "__main__":
    main()
