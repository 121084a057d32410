"""The SFW paper's tables: accuracy of RobustBench models under PGD, SFW, APGD and ASFW.

python examples/robustbench_table.py Wong2020Fast cifar100/Linf/Rice2020Overfitting
"""

import argparse

import torch
import torchattacks
from torch.utils.data import DataLoader

import fw_plugins
from fw_integrations.torchattacks import ASFW, SFW


def attacks(model, steps):
    norm, eps = model.norm, model.eps
    pgd = torchattacks.PGD if norm == "Linf" else torchattacks.PGDL2
    return {
        "Clean": lambda x, y: x,
        "PGD": pgd(model, eps, eps / 4, steps),
        "SFW": SFW(model, eps, steps=steps, norm=norm),
        "APGD": torchattacks.APGD(model, norm, eps, steps),
        "ASFW": ASFW(model, norm, eps, steps),
    }


def accuracy(model, attack, data, device):
    unbroken = 0
    for x, y in DataLoader(data, 128):
        x, y = x.to(device), y.to(device)
        examples = attack(x, y)
        with torch.no_grad():
            unbroken += int(((model(examples).argmax(1) == y) & (model(x).argmax(1) == y)).sum())
    return unbroken / len(data)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", help="NAME or DATASET/NORM/NAME")
parser.add_argument("--model-dir", default="models")
parser.add_argument("--data", help="by default each model's own test set")
parser.add_argument("--data-dir", default="data")
parser.add_argument("--n", type=int, default=1000)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

print("| Model | Clean | PGD | SFW | APGD | ASFW |\n" + "| --- " * 6 + "|")
for name in args.models:
    model = fw_plugins.load_model(f"robustbench:{name}", model_dir=args.model_dir).to(device)
    data = fw_plugins.load_data(args.data or model.data, model, n=args.n, data_dir=args.data_dir)
    shares = (
        accuracy(model, attack, data, device) for attack in attacks(model, args.steps).values()
    )
    print(f"| {name} |", *(f"{share:.2%} |" for share in shares), flush=True)
