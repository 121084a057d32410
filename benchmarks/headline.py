"""The headline from a clone alone: train a robust model, then evaluate it beside AutoAttack.

By default the data is the digits that come with scikit-learn, so nothing is downloaded.
"""

import argparse
from dataclasses import replace
from fractions import Fraction

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import fw_plugins
from defences import Defended, rounded
from ensemble import autoattack, measure, ours, top_three
from fw_plugins.core.devices import chosen_device
from reference import Case, header, row

ATTACKS = {"AutoAttack": autoattack, "fw-plugins": ours, "Top 3, 20 steps": top_three}


def trained(data, eps, epochs, device):
    channels, height, width = data[0][0].shape
    layers = nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    head = nn.Linear(32 * (height // 4) * (width // 4), 100), nn.ReLU()
    centred = fw_plugins.Normalize([0.5], [0.25])
    model = nn.Sequential(centred, *layers, nn.Flatten(), *head, nn.Linear(100, data.class_count))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-3)
    loader = DataLoader(list(data), 64, shuffle=True)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=eps, eps_ramp=1)
    trainer.fit(loader, epochs, progress=False)
    return model.eval()


def compare(title, case):
    with torch.no_grad():
        clean = int((case.model(case.x).argmax(1) == case.y).sum())
    print(f"\n{title}: {clean} of {len(case.x)} images are classified correctly")
    columns = "Unbroken", "Passes per image", "Fewer", "Seconds", "Faster"
    header("Attack", *columns, device=str(case.x.device))
    first = None
    for name, attack in ATTACKS.items():
        unbroken, passes, seconds = measure(case, attack)
        first = first or (passes, seconds)
        fewer, faster = f"{first[0] / passes:.0f}x", f"{first[1] / seconds:.0f}x"
        row(name, unbroken, round(passes), fewer, f"{seconds:.1f}", faster)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="digits", help="such as cifar10, or an image folder")
    parser.add_argument("--model", help="such as robustbench:Wong2020Fast, in place of training")
    parser.add_argument("--eps", type=Fraction, help="by default 0.1 for digits, or else 4/255")
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--epochs", type=int, help="by default, about 100,000 images' worth")
    parser.add_argument("--device")
    args = parser.parse_args()
    device, norm = chosen_device(args.device), "Linf"
    torch.manual_seed(0)
    if args.model:
        model = fw_plugins.load_model(args.model).to(device).eval()
        args.data, args.eps, norm = model.data or args.data, args.eps or model.eps, model.norm
    eps = float(args.eps or (0.1 if args.data == "digits" else 4 / 255))
    if not args.model:
        data = fw_plugins.load_data(args.data, split="train")
        model = trained(data, eps, args.epochs or -(-100_000 // len(data)), device)
    test = fw_plugins.load_data(args.data, model, n=args.images)
    case = Case(model, *(part.to(device) for part in default_collate(list(test))), norm, eps, {})
    compare(f"{args.data} at {norm} {eps:.3g}", case)
    masked = replace(case, model=Defended(model, rounded), x=case.x[:100], y=case.y[:100])
    compare("The same model behind 6-bit rounding", masked)


if __name__ == "__main__":
    main()
