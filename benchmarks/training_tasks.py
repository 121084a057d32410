"""The robust figure of each task on the bundled digits, after training without and with an attack.

Both runs have default settings, and go on from the same standard model.
"""

import copy
import warnings

import torch
from torch import nn
from torch.utils.data import default_collate

import fw_plugins
from fw_plugins import tasks
from reference import header, row
from training import Shuffled

EPS, EPOCHS = 0.1, 6
TRAIN, TEST = (
    default_collate(list(fw_plugins.load_data("digits", split=split, n=n)))
    for split, n in [("train", None), ("test", 200)]
)


def network(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, outputs))


def segmenter():
    return nn.Sequential(nn.Conv2d(1, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 2, 3, 1, 1))


def even_large_looped(x, y):
    return torch.stack([y % 2 == 0, y > 4, torch.isin(y, torch.tensor([0, 6, 8, 9]))], 1).float()


def trained(model, task, x, y, eps):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, task=task, eps=eps)
    trainer.fit(Shuffled(x, y, 64), EPOCHS, progress=False)
    return model


def report(task, models, labels):
    results = [
        fw_plugins.evaluate(m, (TEST[0], labels), EPS, task=task, progress=False) for m in models
    ]
    row(task.name, *(f"{r.clean_accuracy:.1%}, {r.robust_accuracy:.1%}" for r in results))


def main():
    warnings.simplefilter("ignore", fw_plugins.FindingWarning)
    torch.manual_seed(0)
    header("Task", "Without an attack: clean, robust", "With one")
    sign = tasks.Margin(lambda output, y: (0.5 - y) * output[:, 0])
    for task, model, labels_of in [
        (tasks.MultiLabel(per_label=False), network(3), even_large_looped),
        (tasks.Regression(2.0), network(1), lambda x, y: y.float()),
        (sign, network(1), lambda x, y: (y % 2).float()),
        (tasks.Segmentation(), segmenter(), lambda x, y: (x[:, 0] > 0.5).long()),
    ]:
        data = TRAIN[0], labels_of(*TRAIN)
        standard = trained(model, task, *data, 0)
        models = [trained(copy.deepcopy(standard), task, *data, eps) for eps in (0, EPS)]
        report(task, models, labels_of(*TEST))

    encoder, task = trained(network(10), None, *TRAIN, 0), tasks.Similarity(0.95)
    hardened = trained(copy.deepcopy(encoder), task, *TRAIN, EPS)
    report(task, [encoder, hardened], encoder(TEST[0]).detach())


if __name__ == "__main__":
    main()
