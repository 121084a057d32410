"""The tasks' figures: against APGD on each margin apart, on CamVid, and on public models."""

import argparse
from itertools import product

import torch
from pyautoattack.autopgd_base import APGDAttack
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import fw_plugins
from fw_plugins import tasks
from reference import SHARED, header, row, zoo

HELD_OUT = 1000
# The radius and the steps of the training attack. The weak one leaves a rough loss surface.
TRAININGS = {"strong": (0.1, 4), "weak": (0.05, 1)}


def trained(x, y, loss, eps, steps, epochs=3):
    """A small convolutional network, trained against PGD so that some samples hold."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Conv2d(8, 16, 4, 2), nn.ReLU()
    head = nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, y.shape[1])
    model = nn.Sequential(*convolutions, *head)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(32):
            inputs = x[rows]
            for _ in range(steps):
                error = loss(model(inputs.requires_grad_()), y[rows])
                move = eps / steps * torch.autograd.grad(error, inputs)[0].sign()
                inputs = (inputs.detach() + move).clamp(0, 1)
            optimizer.zero_grad()
            loss(model(inputs), y[rows]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


class OneMargin(nn.Module):
    """Two logits, of which the second leads where ``sign * output + offset`` is positive."""

    def __init__(self, model, column, signs, offsets):
        super().__init__()
        self.model, self.column, self.signs, self.offsets = model, column, signs, offsets

    def forward(self, x):
        margin = self.signs * self.model(x)[:, self.column] + self.offsets
        return torch.stack([torch.zeros_like(margin), margin], 1)


def apgd_on_each_margin(model, x, margins, eps):
    """Return ``[N, K]`` flags for the margins that hold. Each is a column, signs and offsets."""
    holds = []
    for column, signs, offsets in margins:
        with torch.no_grad():
            own = OneMargin(model, column, signs, offsets)(x).argmax(1) == 0
        rows = own.nonzero()[:, 0]
        single = OneMargin(model, column, signs[rows], offsets[rows])
        attack = APGDAttack(single, 100, "Linf", eps=eps, seed=0)
        attack.init_hyperparam(x)
        own[rows] = attack.attack_single_run(x[rows], torch.zeros_like(rows))[1]
        holds.append(own)
    return torch.stack(holds, 1)


def ink_and_slant(x):
    """Return two measures of each digit's shape, each with a standard deviation of 2."""
    ink, places = x.sum((1, 2, 3)), torch.arange(28.0) - 13.5
    measures = torch.stack([ink, (x[:, 0] @ places @ places) / ink], 1)
    return 2 * (measures - measures.mean(0)) / measures.std(0)


def against_apgd(count, eps):
    x, digits = zoo().load_data("mnist")
    loops = torch.isin(digits, torch.tensor([0, 6, 8, 9]))
    primes = torch.isin(digits, torch.tensor([2, 3, 5, 7]))
    flags = torch.stack([digits % 2 == 0, digits >= 5, loops, primes], 1).float()
    values, ones = digits[:, None].float(), torch.ones(count)
    shapes = torch.cat([values, ink_and_slant(x)], 1)
    cases = {
        "4 labels": (
            flags,
            nn.BCEWithLogitsLoss(),
            tasks.MultiLabel(),
            [(n, 1 - 2 * flags[:count, n], 0 * ones) for n in range(4)],
        ),
        "1 value, within 1.5": (
            values,
            nn.MSELoss(),
            tasks.Regression(1.5),
            [(0, sign * ones, -sign * values[:count, 0] - 1.5) for sign in (1, -1)],
        ),
        "3 values, within 2": (
            shapes,
            nn.MSELoss(),
            tasks.Regression(2.0),
            [(n, sign * ones, -sign * shapes[:count, n] - 2) for n in range(3) for sign in (1, -1)],
        ),
    }
    header("Network", "Training", "Right", "APGD leaves", "We leave", "APGD's passes", "Ours")
    for (name, (y, loss, task, margins)), training in product(cases.items(), TRAININGS):
        model = zoo().Counted(trained(x[HELD_OUT:], y[HELD_OUT:], loss, *TRAININGS[training]))
        result = fw_plugins.evaluate(model, (x[:count], y[:count]), eps, task=task, progress=False)
        model.forwards = model.backwards = 0
        holds = apgd_on_each_margin(model, x[:count], margins, eps)
        counts = [int(flags.sum()) for flags in (result.correct, holds.all(1), result.robust)]
        passes = (model.forwards + model.backwards) // count, result.passes // count
        row(name, training, *counts, *passes)
        if ours := result.metrics.get("robust_label_accuracy"):
            by_label = holds.sum(0).tolist(), [round(count * one) for one in ours]
            row("each label", training, "", *by_label, "", "")


def camvid(first):
    x, masks = (part[first::2] for part in zoo().load_data("camvid"))
    task = tasks.Segmentation(ignore_index=255)
    header("Effort", "Pixels right", "Mean IoU", "Passes per image")
    for effort in ("quick", "standard"):
        model = zoo().load_model("camvid_unet")[0]
        result = fw_plugins.evaluate(model, (x, masks), effort=effort, task=task, progress=False)
        iou = 100 * result.metrics["robust_mean_iou"]
        row(effort, f"{result.robust_accuracy:.1%}", f"{iou:.1f}", result.passes // len(x))


def pretrained(count):
    """Similarity on DINOv2, and segmentation on one of torchvision's architectures."""
    header("Model", "Images", "Clean", "Robust", "Passes per image")
    task = tasks.Similarity(0.5)
    encoder = fw_plugins.load_model("hf:facebook/dinov2-small", task=task)
    folder = fw_plugins.load_data(SHARED / "data" / "imagenet_sample", encoder, n=count, task=task)
    images = torch.stack([sample[0] for sample in folder])
    with torch.no_grad():
        references = encoder(images.flip(3))  # another picture of the same thing
    x, masks = zoo().load_data("camvid")
    segmenter = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=11)
    for layer in segmenter.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.1  # its own 0.01 would not settle in so short a run
    segmentation = tasks.Segmentation(ignore_index=255)
    optimizer = torch.optim.Adam(segmenter.parameters(), 3e-3)
    trainer = fw_plugins.AdversarialTrainer(segmenter, optimizer, task=segmentation, eps=0)
    trainer.fit(10 * list(zip(x[1::2].split(10), masks[1::2].split(10), strict=True)), 15)
    for name, model, data, own in [
        ("DINOv2", encoder, (images, references), task),
        ("LR-ASPP", segmenter, (x[::2], masks[::2]), segmentation),
    ]:
        result = fw_plugins.evaluate(model, data, 4 / 255, task=own, progress=False)
        shares = f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}"
        row(name, len(result), *shares, result.passes // len(result))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["apgd", "camvid", "pretrained"])
    parser.add_argument("--count", type=int, default=500, help="the number of digits")
    parser.add_argument("--eps", type=float, default=0.1, help="the radius for the digits")
    parser.add_argument("--first", type=int, default=0, help="the first of every second image")
    parser.add_argument("--images", type=int, default=16, help="the number of ImageNet's images")
    args = parser.parse_args()
    if args.which == "apgd":
        against_apgd(args.count, args.eps)
    elif args.which == "camvid":
        camvid(args.first)
    else:
        pretrained(args.images)


if __name__ == "__main__":
    main()
