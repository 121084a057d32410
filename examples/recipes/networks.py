"""ResNet-18 as it is used on CIFAR: a 3x3 first layer, and no pooling after it."""

from itertools import pairwise

import torch
from torch import nn
from torchvision.models import resnet18


def cifar10_resnet18(classes=10):
    model = resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


def cifar100_resnet18():
    return cifar10_resnet18(100)


class Normalised(nn.Module):
    """CIFAR-10's pixels, with each channel brought to mean 0 and deviation 1."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.491, 0.482, 0.447]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.247, 0.243, 0.262]).view(3, 1, 1))

    def forward(self, x):
        return (x - self.mean) / self.std


def activation(width):
    return nn.Sequential(nn.BatchNorm2d(width), nn.SiLU())


class PreActivationBlock(nn.Module):
    """A residual block that normalises ahead of its convolutions (He et al., 2016)."""

    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.entry = activation(before)
        self.shortcut = nn.Conv2d(before, width, 1, stride, bias=False) if stride > 1 else None
        self.branch = nn.Sequential(
            nn.Conv2d(before, width, 3, stride, padding=1, bias=False),
            activation(width),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
        )

    def forward(self, x):
        active = self.entry(x)
        return self.branch(active) + (x if self.shortcut is None else self.shortcut(active))


def preactivation_resnet18(classes=10, widths=(64, 64, 128, 128, 256, 256, 512, 512)):
    return nn.Sequential(
        Normalised(),
        nn.Conv2d(3, widths[0], 3, padding=1, bias=False),
        *(PreActivationBlock(*pair) for pair in pairwise([widths[0], *widths])),
        activation(widths[-1]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )
