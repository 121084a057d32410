"""The manual's code samples and the examples run as they are written."""

import re
import runpy
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path

import art.attacks.evasion
import art.defences.trainer
import numpy as np
import pandas as pd
import pytest
import torch
import torchattacks
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins
from entries import art_classifier
from fw_plugins.cli.settings import Train
from fw_plugins.settings.reading import read_settings
from fw_plugins.sources.models import imported
from fw_plugins.training import recipes
from models import digits_problem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_A_DOWNLOAD = re.compile("robustbench:|cifar10")
# A command with these words gets one more flag, so that it is done sooner.
SHORTER = {"evaluate --model timm:": "--size=32", "--epochs 10": "--epochs=2"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def loans(count=100):
    random = np.random.default_rng(0)
    ranges = {"months": (12, 48), "amount": (1000, 6000), "credits": (1, 4), "age": (18, 70)}
    table = pd.DataFrame({name: random.integers(*both, count) for name, both in ranges.items()})
    table["purpose"] = random.choice(["car", "home", "travel"], count)
    table["housing"] = random.choice(["own", "rent"], count)
    return table.assign(risk=np.where(table.amount > 100 * table.months, "bad", "good"))


@pytest.fixture
def readers_own(command):
    """The files and the variables that the samples take for granted."""
    model, images, labels = digits_problem(24)
    Path("model.py").write_text("from networks import digits as build")
    torch.save(model.state_dict(), "weights.pt")
    np.savez("test.npz", x=images, y=labels)
    Path("images/n01440764").mkdir(parents=True)
    Image.new("RGB", (40, 30)).save("images/n01440764/black.png")
    loans().to_csv("loans.csv", index=False)
    shutil.copytree(ROOT / "examples", "examples")
    dataset, x, y = TensorDataset(images, labels), images.numpy(), labels.numpy()
    classifier = art_classifier(
        model, (1, 8, 8), optimizer=torch.optim.SGD(model.parameters(), 0.1)
    )
    return {
        **{"model": model, "images": images, "labels": labels, "classifier": classifier},
        **{"x": x, "y": y, "x_held_out": x, "y_held_out": y},
        **{"dataset": dataset, "loader": DataLoader(dataset, 8)},
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_links_lead_somewhere(page, readers_own, command, monkeypatch):
    for block in blocks(page, "python") + blocks(page, "yaml"):
        if named := re.match(r"# (\w+\.\w+)\n", block):  # a file for the reader to save
            Path(named[1]).write_text(block)
    for line in "".join(blocks(page, "sh")).splitlines():
        name, *arguments = shlex.split(line, comments=True)
        if name == "fw-plugins":
            arguments += [flag for words, flag in SHORTER.items() if words in line]
            with monkeypatch.context() as patch:
                if NEEDS_A_DOWNLOAD.search(line):  # so only its flags are checked
                    patch.setattr(import_module(f"fw_plugins.cli.{arguments[0]}"), "run", print)
                code, _, error = command(*arguments)
            assert code == 0, error
    for block in blocks(page, "python"):
        exec(block, readers_own)

    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    re.findall(r"^\| `(.*)` \| `(.*)` \|$", (ROOT / "docs/switching.md").read_text("utf-8"), re.M),
)
def test_each_replacement_for_a_hosts_call_works(theirs, ours, readers_own):
    fw_plugins.register()
    hosts = {"torchattacks": torchattacks, "np": np, "fw_plugins": fw_plugins}
    names = vars(art.attacks.evasion) | vars(art.defences.trainer) | hosts | readers_own
    model, images, labels = names["model"], names["images"][:2], names["labels"][:2]
    made = eval(ours, names | {"images": images, "labels": labels})
    if isinstance(made, art.defences.trainer.Trainer):
        before = model(images)
        made.fit(names["x"], names["y"])
        assert not torch.equal(model(images), before)
        return
    if isinstance(made, torchattacks.attack.Attack):
        made = made(images, labels)
    elif isinstance(made, art.attacks.EvasionAttack):
        made = torch.as_tensor(made.generate(images.numpy(), labels.numpy()))
    assert made.shape == images.shape
    assert not torch.equal(made, images)
    if "run_standard_evaluation" not in theirs:
        eval(theirs, names)


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("attack_in_torchattacks.py", "FWAutoAttack"),
        ("evaluate_and_diagnose.py", "The gradients are masked"),
        ("fine_tune_in_art.py", "Accuracy under attack"),
        ("train_in_own_loop.py", "robust at 0.1"),
        ("train_in_lightning.py", "robust at 0.1"),
        ("distortion.py --small", "FW(20) on the robust model"),
        ("budget_sweep.py --small", "AdaptP(steps=4"),
        ("training_table.py --small --rows FW(3)", "| FW(3) |"),
        ("gap_convergence.py --epochs-per-stage 1", "momentum 0.9, both"),
    ],
)
def test_examples(line, printed, command, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_path(ROOT / "examples" / sys.argv[0], run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_manual_has_the_recipe_for_those_without_a_clone(tmp_path):
    (shown := tmp_path / "recipe.yaml").write_text(blocks(ROOT / "docs/training.md", "yaml")[0])
    shipped = ROOT / "examples/recipes/timm_finetune.yaml"
    assert read_settings(Train, shown) == read_settings(Train, shipped)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/recipes/cifar*.yaml")), ids=lambda path: path.name
)
def test_the_papers_recipes_build(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    recipe = read_settings(Train, path)
    model = fw_plugins.load_model(recipe.model)
    optimizer = recipes.optimizer_of(recipe, model)
    assert recipes.scheduler_of(recipe, optimizer).get_last_lr() == [0.1]
    fw_plugins.AdversarialTrainer(model, optimizer, **recipes.trainer_settings(recipe, imported))
    assert model(torch.rand(1, 3, 32, 32)).shape[1] == int(recipe.data.removeprefix("cifar"))
    sampler = recipes.sampler_of(recipe, range(50_000), 0)
    sampler.set_epoch(recipe.epochs - 1)
    assert sampler.batch_size == (2048 if recipe.optimizer == "sfw" else 128)
