"""The training paper's setting, for the examples that repeat its figures."""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import digits
import torch
from recipes.networks import cifar10_resnet18
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fw_plugins

STANDARD_WEIGHTS = "runs/cifar10-standard/last.pt"


@dataclass
class Setting:
    standard: torch.nn.Module
    """Trained without an attack."""
    loader: DataLoader
    test: tuple
    eps: float
    epochs: int
    augment: str

    def trainer(self, model, budget, **settings):
        """SGD at 0.1, and at 0.01 for the second half."""
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [self.epochs // 2])
        settings |= {"eps": self.eps, "augment": self.augment, "scheduler": scheduler}
        return fw_plugins.AdversarialTrainer(model, optimizer, budget=budget, **settings)


def parser_of(description, plot=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="seconds, on the bundled digits")
    parser.add_argument("--levels", type=float, default=8, help="eps in 255ths: 8 or 16")
    parser.add_argument(
        "--weights", default=STANDARD_WEIGHTS, help="by default from cifar10_standard.yaml"
    )
    if plot is not None:
        parser.add_argument("--plot", default=plot)
    return parser


def setting_of(args):
    torch.manual_seed(0)
    if args.small:
        train, test = (
            [part[:128] for part in load()] for load in (digits.train_set, digits.test_set)
        )
        loader = DataLoader(TensorDataset(*train), 32, shuffle=True)
        return Setting(digits.trained_network(), loader, tuple(test), args.levels / 255, 2, "none")
    if (
        args.weights == STANDARD_WEIGHTS
        and not Path(args.weights).with_name("report.json").exists()
    ):
        recipe = Path(__file__).parent / "recipes" / "cifar10_standard.yaml"
        subprocess.run(
            [sys.executable, "-m", "fw_plugins", "train", "--config", recipe], check=True
        )
    model = cifar10_resnet18().to("cuda" if torch.cuda.is_available() else "cpu")
    model.load_state_dict(torch.load(args.weights, "cpu", weights_only=True)["model"])
    train = default_collate(list(fw_plugins.load_data("cifar10", split="train")))
    test = default_collate(list(fw_plugins.load_data("cifar10", n=1000)))
    loader = DataLoader(TensorDataset(*train), 128, shuffle=True)
    return Setting(model, loader, tuple(test), args.levels / 255, 30, "crop-flip")
