"""ResNet-18 as it is used on CIFAR: a 3x3 first layer, and no pooling after it."""

from torch import nn
from torchvision.models import resnet18


def cifar10_resnet18(classes=10):
    model = resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


def cifar100_resnet18():
    return cifar10_resnet18(100)
