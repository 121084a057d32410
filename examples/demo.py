"""Train a small network on scikit-learn's digits, offline, and attack it through both hosts."""

import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from sklearn.datasets import load_digits
from torch import nn

import fw_plugins

EPS = 0.1
HELD_OUT = 400

fw_plugins.register()
torch.manual_seed(0)

digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
labels = torch.tensor(digits.target)[order]
x, y = images[:HELD_OUT], labels[:HELD_OUT]

model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
loss = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-3)
for _ in range(200):
    optimizer.zero_grad()
    loss(model(images[HELD_OUT:]), labels[HELD_OUT:]).backward()
    optimizer.step()


def show(name, inputs):
    accuracy = (model(torch.as_tensor(inputs)).argmax(1) == y).float().mean()
    print(f"{name:<48}{accuracy:7.1%}")


print(f"Accuracy on {HELD_OUT} held-out digits, Linf eps = {EPS}")
show("clean", x)
show("robust, torchattacks.SFW", torchattacks.SFW(model, eps=EPS)(x, y))
show("robust, torchattacks.ASFW", torchattacks.ASFW(model, eps=EPS)(x, y))

classifier = PyTorchClassifier(model, loss, (1, 8, 8), 10, clip_values=(0, 1), device_type="cpu")
for kind in (evasion.StochasticFrankWolfe, evasion.AutoStochasticFrankWolfe):
    show(f"robust, ART's {kind.__name__}", kind(classifier, eps=EPS).generate(x.numpy(), y.numpy()))
