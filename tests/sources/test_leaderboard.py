import json
from importlib import metadata
from pathlib import Path

import pyautoattack
import pytest
from PIL import Image

from fw_integrations import robustbench
from fw_plugins import load_data, load_model
from fw_plugins.data.labels import imagenet_ids
from fw_plugins.hosts import MissingHostError
from fw_plugins.sources.folders import BENCHMARK_IDS
from fw_plugins.sources.leaderboard import Board

# Class 0 wins while the mean is above a half, and class 1 otherwise.
MODEL = """
import fw_plugins, torch, torchvision
class Mean(torch.nn.Module):
    def forward(self, x):
        lead = x.flatten(1).mean(1, keepdim=True) - 0.5
        scores = torch.cat([lead, -lead, lead * 0 - torch.arange(1, 999)], 1)
        return scores.roll({label}, 1)
def build():
    return fw_plugins.LoadedModel(Mean(), transform=torchvision.transforms.ToTensor())
def random():
    return fw_plugins.LoadedModel(torch.nn.Sequential(Noise(), Mean()))
def flat():
    return fw_plugins.LoadedModel(torch.nn.Sequential(Round(), Mean()))
class Round(torch.nn.Module):
    def forward(self, x):
        return (x * 8).round() / 8
class Noise(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)
"""
FLAGS = ["leaderboard", "--data", "imagenet", "--data-dir", ".", "--n", 3, "--out", "Doe2026"]


@pytest.fixture
def imagenet(command):
    """The first three standard images. Only the first can be right."""
    files = metadata.distribution("robustbench").locate_file(BENCHMARK_IDS).read_text().split()
    for name in imagenet_ids():
        Path("val", name).mkdir(parents=True)
    Path("net.py").write_text(MODEL.format(label=imagenet_ids().index(files[0][:9])))

    def paint(level):
        for file in files[:3]:
            Image.new("RGB", (4, 4), (level,) * 3).save(Path("val", file), "PNG")

    return paint


def test_an_entry_has_autoattacks_figure_and_is_resumed(imagenet, command, monkeypatch):
    standard = pyautoattack.AutoAttack._set_version

    def shortened(attack, version):  # a robust sample would take 7,000 steps
        standard(attack, version)
        attack.square.n_queries = attack.fab.n_iter = attack.apgd_targeted.n_iter = 10

    monkeypatch.setattr(pyautoattack.AutoAttack, "_set_version", shortened)
    imagenet(133)  # 5.5 levels above a half, and eps is 4
    code, _, error = command(*FLAGS, "--model", "net.py:build")
    assert code == 0, error
    path = Path("Doe2026/model_info/imagenet/Linf/Doe2026.json")
    entry = json.loads(path.read_text())
    assert [entry[key] for key in ("clean_acc", "autoattack_acc", "external")] == ["33.33"] * 3
    assert "first 3 of the 5,000" in entry["footnote"]

    path.write_text(json.dumps(entry | {"authors": "Doe", "clean_acc": "99"}))
    monkeypatch.delattr(pyautoattack, "AutoAttack")
    assert command(*FLAGS, "--model", "net.py:build")[0] == 0
    assert json.loads(path.read_text()) == entry | {"authors": "Doe"}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_entry_is_that_of_robustbenchs_own_benchmark(imagenet, command):
    imagenet(130)
    model, host = load_model("net.py:build"), robustbench.import_robustbench()
    options = {"data_dir": ".", "eps": 4 / 255, "preprocessing": model.transform, "log_path": "log"}
    found = host.benchmark(model, 3, "imagenet", to_disk=True, model_name="Doe", **options)
    assert found == (pytest.approx(1 / 3), 0)
    assert "robust accuracy after APGD-CE" in Path("log").read_text()
    assert command(*FLAGS, "--model", "net.py:build")[0] == 0
    ours = json.loads(Path("Doe2026/model_info/imagenet/Linf/Doe2026.json").read_text())
    theirs = json.loads(Path("model_info/imagenet/Linf/Doe.json").read_text())
    for key in ("clean_acc", "autoattack_acc"):
        assert float(ours[key]) == float(theirs[key])
    assert set(ours) - set(theirs) == {"external", "unreliable"}
    written = [
        ours[key] for key in ("eps", "autoattack_acc", "number_forward_passes", "unreliable")
    ]
    assert written == ["4/255", "0.00", 1, False]


def test_what_our_attacks_add_lowers_the_best_known_figure():
    entry = Board("cifar10", "L2").entry(10_000, clean=9000, autoattack=6001, all_attacks=5990)
    assert (entry["autoattack_acc"], entry["external"], entry["eps"]) == ("60.01", "59.90", "0.5")
    assert entry["footnote"] == "With the attacks of fw-plugins added, 59.90% are robust."
    assert not entry["unreliable"]
    assert Board("cifar10", "L2").entry(100, clean=90, autoattack=60, all_attacks=50)["unreliable"]


def test_the_named_crops_are_robustbenchs(imagenet):
    imagenet(0)
    image = Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 20).convert("RGB")
    for file in Path("val").glob("*/*"):
        image.save(file, "PNG")
    named = dict(robustbench.import_robustbench().data.PREPROCESSINGS)
    del named[None]
    for name, transform in named.items():
        model = load_model("net.py:build", preprocessing=name)
        assert load_data("imagenet", model, data_dir=".")[0][0].equal(transform(image))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["net.py:random"], "is randomised"),
        (["net.py:flat"], "one of zero"),
        (["net.py:build", "--norm", "L2"], "no leaderboard"),
    ],
)
def test_what_no_leaderboard_takes_is_refused_at_once(imagenet, command, flags, message):
    imagenet(133)
    code, _, error = command(*FLAGS, "--model", *flags)
    assert (code, message in error, Path("Doe2026").exists()) == (2, True, False)


def test_the_remedy_names_each_missing_file_of_an_ensemble(tmp_path):
    (tmp_path / "Chen.pt_m0.pt").touch()
    remedy = robustbench._remedy(tmp_path / "Chen.pt", ["first", "second"])
    assert remedy.endswith(f"browser: {robustbench.DRIVE}second to {tmp_path / 'Chen.pt_m1.pt'}")


def test_the_remedy_for_one_extra_keeps_the_pins_of_the_others():
    """Alone, the newest transformers brings a hub client that RobustBench's timm cannot use."""
    remedy = str(MissingHostError("hf"))
    assert all(f'"{pin}"' in remedy for pin in ("transformers>=5", "huggingface-hub<2"))
    assert "pytest" not in remedy
