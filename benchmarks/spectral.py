"""The record's recipe at a size that a CPU affords, with the spectral ball and with SGD alone.

Each run trains a narrow pre-activation network on CIFAR-10 at 8/255, with two attack steps.
"""

import argparse
import io
import runpy
import tarfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import fw_plugins
from fw_plugins.cli.settings import Train
from fw_plugins.settings.reading import read_settings
from fw_plugins.training import recipes
from fw_plugins.training.batches import TensorBatches
from reference import zoo

RECIPES = Path(__file__).parents[1] / "examples/recipes"
VARIANTS = {
    "spectral": {},
    **{f"SGD {rate}": {"lr": rate, "spectral_lr": None} for rate in (0.2, 0.4, 0.8)},
}


def images(split, count):
    """Return a random choice of a split's images, which are stored class by class."""
    with tarfile.open(zoo().HERE / "data/cifar10_jpeg.tar.xz") as archive:
        files = {
            Path(file.name): archive.extractfile(file).read()
            for file in archive
            if file.isfile() and split in Path(file.name).parts
        }
    paths, classes = sorted(files), sorted({path.parent.name for path in files})
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))[:count]
    chosen = [paths[row] for row in order]
    x = torch.stack([to_tensor(Image.open(io.BytesIO(files[path]))) for path in chosen])
    return x, torch.tensor([classes.index(path.parent.name) for path in chosen])


def trained(recipe, data, seed):
    torch.manual_seed(seed)
    model = runpy.run_path(RECIPES / "networks.py")["preactivation_resnet18"](widths=(8, 16, 32))
    model[1].stride = 2, 2  # which saves three quarters of the work
    optimizer = recipes.optimizer_of(recipe, model.to(memory_format=torch.channels_last))
    settings = recipes.trainer_settings(recipe, None)
    scheduler = recipes.scheduler_of(recipe, optimizer)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, scheduler=scheduler, **settings)
    loader = TensorBatches(*data, recipes.sampler_of(recipe, data[0], seed))
    trainer.fit(loader, recipe.epochs, progress=False)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    train, test = images("train", 10_000), images("test", 2000)
    small = {"epochs": 4, "lr_warmup": 0.6, "batch_size": 100, "augment": "none"}
    small |= {"precision": "model", "compile": False, "budget": "auto", "steps": 2}
    record = read_settings(Train, RECIPES / "record_cifar10.yaml")
    for name in args.variants:
        recipe, figures = replace(record, **small | VARIANTS[name]), []
        for seed in args.seeds:
            began = time.process_time()
            model = trained(recipe, train, seed)
            seconds = time.process_time() - began
            result = fw_plugins.evaluate(model, test, recipe.eps, effort="quick", progress=False)
            figures.append([100 * result.clean_accuracy, 100 * result.robust_accuracy, seconds])
        clean, robust, seconds = torch.tensor(figures).mean(0).tolist()
        by_seed = ", ".join(f"{one[1]:.1f}" for one in figures)
        print(f"| {name} | {clean:.1f}% | {robust:.1f}% | {by_seed} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
