"""Everything that needs a GPU, in parts that are sized for under ten minutes on a recent one.

A training part that is named stops after eight minutes, and goes on when it is repeated. With no
part named, all run in order. --small runs them on a CPU, on the bundled digits.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from pyautoattack.autopgd_base import APGDAttack
from torch.utils.data import default_collate

import fw_plugins
from ensemble import autoattack, cell, measure, ours
from fw_plugins.cli.settings import Train
from fw_plugins.runs.format import read_torch, write_torch
from fw_plugins.settings.reading import read_settings
from fw_plugins.sources.models import imported
from fw_plugins.training import recipes
from fw_plugins.training.batches import augmented
from reference import SHARED, Case, clock, header, row, timed
from training import Shuffled, plain_loop

ROOT = Path(__file__).resolve().parents[1]
SMALL = {"model": "fw_plugins.cli.demo:digits_network", "data": "digits", "epochs": 12, "lr": 0.05}


def recipe_of(args, name):
    recipe = read_settings(Train, ROOT / "examples" / "recipes" / f"{name}.yaml")
    recipe = replace(recipe, model=str(ROOT / recipe.model), data=args.data, epochs=args.epochs)
    return replace(recipe, **SMALL) if args.small else recipe


def tensors(args, spec, model, **options):
    data = fw_plugins.load_data(spec, model, data_dir=args.data_dir, **options)
    return [part.to(args.device) for part in default_collate(list(data))]


class Augmented(Shuffled):
    """Shifts and mirrors on the device, so that loading slows neither method."""

    def __iter__(self):
        return ((augmented(x, "crop-flip"), y) for x, y in super().__iter__())


def by_frank_wolfe(recipe, model, optimizer, scheduler, loader, done):
    """One epoch. Each begins with a check, so the budget needs only its number."""
    settings = recipes.trainer_settings(recipe, imported) | {"augment": "none"}  # the loader does
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, scheduler=scheduler, **settings)
    trainer.step_schedule.epoch = done
    return trainer.fit(loader, 1, progress=False)[0].passes


def by_pgd(recipe, model, optimizer, scheduler, loader, done):
    return plain_loop(model, optimizer, scheduler, loader, recipe.eps, 1, steps=10)["passes"]


def train(args, name, method):
    deadline = clock() + 60 * args.minutes
    is_first, path = name == "standard", args.out / f"{name}.pt"
    recipe = recipe_of(args, "cifar10_standard" if is_first else "cifar10_resnet18")
    torch.manual_seed(0)
    model = fw_plugins.load_model(recipe.model, None if is_first else args.out / "standard.pt")
    model = model.network.to(args.device, memory_format=torch.channels_last)
    loader = Augmented(*tensors(args, recipe.data, model, split="train"))
    optimizer = recipes.optimizer_of(recipe, model)
    parts = {"model": model, "optimizer": optimizer}
    parts["scheduler"] = recipes.scheduler_of(recipe, optimizer)

    costs = []
    if path.exists():
        stored = read_torch(path, "checkpoint")
        costs = stored["costs"]
        for key, part in parts.items():
            part.load_state_dict(stored[key])
    for done in range(len(costs), recipe.epochs):
        if clock() > deadline:
            raise SystemExit(f"{done} of {recipe.epochs} epochs are done. Repeat the command.")
        torch.manual_seed(done)
        costs.append(timed(method, recipe, *parts.values(), loader, done))
        write_torch(
            path, {"costs": costs} | {key: part.state_dict() for key, part in parts.items()}
        )

    test = tensors(args, recipe.data, model, n=2000)
    result = fw_plugins.evaluate(model, test, 8 / 255, progress=False)
    passes, seconds = map(sum, zip(*costs, strict=True))
    accuracy = f"{result.clean_accuracy:.2%}", f"{result.robust_accuracy:.2%}"
    path.with_suffix(".json").write_text(json.dumps([name, *accuracy, passes, round(seconds)]))
    header("Training", "Clean", "Robust", "Passes", "Seconds", device=args.device)
    for finished in sorted(args.out.glob("*.json")):
        row(*json.loads(finished.read_text()))


def robust_case(args):
    recipe = recipe_of(args, "cifar10_resnet18")
    source = [args.model] if args.model else [recipe.model, args.out / "adapt.pt"]
    model = fw_plugins.load_model(*source).to(args.device)
    x, y = tensors(args, model.data or recipe.data, model, n=4 if args.small else args.images)
    return Case(model, x, y, model.norm, model.eps or recipe.eps, {})


def apgd_of(case, model):
    try:
        from torchattacks import APGD
    except ImportError:
        return "pyautoattack's APGD", APGDAttack(model, 100, case.norm, eps=case.eps).perturb
    return "torchattacks.APGD", APGD(model, case.norm, case.eps, steps=100)


def by_apgd(case, model):
    attack = apgd_of(case, model)[1]
    return torch.cat(
        [attack(*batch) for batch in zip(case.x.split(500), case.y.split(500), strict=True)]
    )


def by_asfw(case, model):
    return fw_plugins.ASFW(norm=case.norm, eps=case.eps, batch_size=500)(model, case.x, case.y)


def compare(args, attacks, case=None):
    case = case or robust_case(args)
    header("Attack", "Unbroken / passes per image / seconds", device=args.device)
    for name, attack in attacks(case).items():
        if attack is not autoattack:  # warms up cuDNN, which AutoAttack's long run does in passing
            measure(case, attack)
        row(name, cell(*measure(case, attack)))


def deep(args):
    """Two robust ResNets and timm's ResNet-18, from the folder of reference models."""
    if args.small or not SHARED.exists():
        return
    model = fw_plugins.load_model("timm:resnet18.a1_in1k").to(args.device)
    x, y = tensors(args, SHARED / "data" / "imagenet_sample", model)
    cases = [Case.load(name, device=args.device) for name in ("deep_resnet20", "deep_resnet32")]
    for case in (*cases, Case(model, x, y, "Linf", 4 / 255, {})):
        compare(args, lambda case: {"ours": ours, "AutoAttack": autoattack}, case)


def tests(args):
    subprocess.run(
        [sys.executable, "-m", "pytest", "tests/devices", "tests/search"], cwd=ROOT, check=True
    )


PARTS = {
    "tests": tests,
    "standard": lambda args: train(args, "standard", by_frank_wolfe),
    "adapt": lambda args: train(args, "adapt", by_frank_wolfe),
    "pgd": lambda args: train(args, "pgd", by_pgd),
    "attack": lambda args: compare(
        args, lambda case: {"ASFW": by_asfw, apgd_of(case, case.model)[0]: by_apgd}
    ),
    "ensemble": lambda args: compare(args, lambda case: {"ours": ours, "AutoAttack": autoattack}),
    "deep": deep,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--data", default="cifar10", help="or a folder with train/ and test/")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--model", help="attack this, such as robustbench:Wong2020Fast")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    args = parser.parse_args()
    if set(args.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if not (args.small or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU: add --small")
    args.minutes = 8 if args.parts else torch.inf
    torch.backends.cudnn.benchmark = True
    args.device = "cuda" if torch.cuda.is_available() else "cpu"
    args.out = args.out / "small" if args.small else args.out
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.parts or PARTS:
        PARTS[part](args)


if __name__ == "__main__":
    main()
