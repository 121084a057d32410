import json
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import networks
from fw_integrations import robustbench
from fw_plugins import load_data, load_model
from fw_plugins.sources.preprocessing import Preprocessing


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "write",
    [
        save_file,
        torch.save,
        lambda weights, path: torch.save(
            {"epoch": 3, "state_dict": prefixed("module.", weights)}, path
        ),
        lambda weights, path: torch.save(
            {"mine": prefixed("module._orig_mod.", weights), "best": np.float64(0.5)}, path
        ),
        lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    ],
)
@pytest.mark.parametrize("spec", ["networks:digits", f"{networks.__file__}:digits"])
def test_own_weights_in_every_form(tmp_path, write, spec):
    original, x = networks.digits(), torch.rand(2, 1, 8, 8)
    write(original.state_dict(), tmp_path / "weights")
    model = load_model(spec, tmp_path / "weights", mean=[0.5], std=[0.25])
    torch.testing.assert_close(model(x), original((x - 0.5) / 0.25))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def torn(write):
    def spoil(path):
        write(networks.digits().state_dict(), path)
        path.write_bytes(path.read_bytes()[:-200])

    return spoil


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("\n<!DOCTYPE html><html>"), "an HTML page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda path: path.write_text("hello"), "truncated"),
        (Path.touch, "truncated"),
        (torn(torch.save), "truncated"),
        (torn(save_file), "truncated"),
        (lambda path: torch.save(Trap(path.with_name("sprung")), path), "Python objects"),
        (lambda path: torch.save(networks.digits(), path), "Python objects"),
        (lambda path: torch.save(networks.stateful().state_dict(), path), "do not fit"),
        (
            lambda path: torch.save({"a": {"w": torch.ones(1)}, "b": {"w": torch.ones(1)}}, path),
            "several",
        ),
        (lambda path: None, "no file"),
    ],
)
def test_bad_weight_files_are_named_and_never_run(tmp_path, write, message):
    write(tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=message):
        load_model("networks:digits", tmp_path / "weights.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("timm:resnet18.a1_in1", r"Did you mean resnet18\.a1_in1k"),
        ("robustbench:Wong2020Fats", "Did you mean Wong2020Fast"),
        ("tim:resnet18", "Did you mean timm"),
        ("networks:digit", "Did you mean digits"),
        ("resnet18", "timm:NAME"),
        ("missing.py:build", "no file"),
        ("torch.nn:Linear", "without arguments"),
    ],
)
def test_unknown_names_get_suggestions(spec, message):
    with pytest.raises(ValueError, match=message):
        load_model(spec)


def test_other_packages_can_add_a_source(tmp_path, monkeypatch):
    (tmp_path / "hub-1.dist-info").mkdir()
    (tmp_path / "hub-1.dist-info" / "METADATA").write_text("Name: hub\nVersion: 1\n")
    (tmp_path / "hub-1.dist-info" / "entry_points.txt").write_text(
        "[fw_plugins.models]\nhub = own_hub:load\n"
    )
    (tmp_path / "own_hub.py").write_text(
        "import fw_plugins, torch\n"
        "def load(request):\n"
        "    return fw_plugins.LoadedModel(getattr(torch.nn, request.name)(), eps=0.3)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = load_model("hub:Flatten")
    assert (type(model.network), model.eps) == (torch.nn.Flatten, 0.3)


@pytest.mark.parametrize("name", ["test_vit", "resnet10t"])
def test_timms_transform_and_normalisation_are_applied_exactly_once(tmp_path, name):
    original = timm.create_model(name, num_classes=7).eval()
    torch.save(original.state_dict(), tmp_path / "tuned.pt")
    model = load_model(f"timm:{name}", tmp_path / "tuned.pt")
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    x = Preprocessing.of(model, None).image(image)
    assert 0 <= x.min() < x.max() <= 1
    torch.testing.assert_close(model(x[None]), original(transform(image)[None]))
    assert torch.equal(Preprocessing.of(model, None).array(x), x)


@torch.no_grad()
def test_a_pretrained_timm_model_gets_timms_own_accuracy(shared):
    model = load_model("timm:resnet18.a1_in1k")
    data = torch.utils.data.DataLoader(load_data(shared / "data" / "imagenet_sample", model), 10)
    with torch.no_grad():
        assert sum(int((model(x).argmax(1) == y).sum()) for x, y in data) == 84


def test_a_robustbench_model_from_a_local_folder(command):
    host = robustbench.import_robustbench()
    assert not {"autoattack", "autoattack.state"} & set(sys.modules)
    enums = host.model_zoo.enums
    entry = host.model_zoo.model_dicts[enums.BenchmarkDataset.cifar_10][enums.ThreatModel.L2]
    torch.manual_seed(0)
    original, x = entry["Rice2020Overfitting"]["model"]().eval(), torch.rand(2, 3, 32, 32)
    path = Path("zoo/cifar10/L2/Rice2020Overfitting.pt")
    path.parent.mkdir(parents=True)
    torch.save(original.state_dict(), path)
    np.savez("data.npz", x=x, y=[int(original(x)[0].argmax()), int(original(x)[1].argmin())])

    flags = ["evaluate", "--model", "robustbench:Rice2020Overfitting", "--model-dir", "zoo"]
    flags += ["--data", "data.npz", "--effort", "quick", "--out", "run"]
    assert command(*flags)[0] == 0
    report = json.loads(Path("run/report.json").read_text())
    assert (report["norm"], report["eps"], report["clean_accuracy"]) == ("L2", 0.5, 0.5)

    path.write_text("<html>Quota exceeded</html>")
    code, _, error = command(*flags)
    assert code == 2
    assert "Rice2020Overfitting.pt is an HTML page" in error


def test_files_that_torchattacks_overwrote_get_the_repair_command(tmp_path, monkeypatch):
    record = metadata.distribution("robustbench").read_text("RECORD")
    (tmp_path / "robustbench-1.1.1.dist-info").mkdir()
    (tmp_path / "robustbench-1.1.1.dist-info" / "METADATA").write_text(
        "Name: robustbench\nVersion: 1.1.1\n"
    )
    (tmp_path / "robustbench-1.1.1.dist-info" / "RECORD").write_text(record)
    (tmp_path / "robustbench").mkdir()
    (tmp_path / "robustbench" / "__init__.py").write_text("# an old copy")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="pip install --force-reinstall --no-deps robustbench=="):
        robustbench.import_robustbench.__wrapped__()


@pytest.mark.parametrize(("size", "is_test"), [(None, True), (224, True), (96, False)])
def test_timms_transform_at_the_test_size_and_at_any_other(tmp_path, size, is_test):
    original = timm.create_model("resnet10t")
    torch.save(original.state_dict(), tmp_path / "weights.pt")
    image = Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 20).convert("RGB")
    config = timm.data.resolve_model_data_config(
        original, {"img_size": size}, use_test_size=is_test
    )
    for built_at in {None, size}:
        model = load_model("timm:resnet10t", tmp_path / "weights.pt", size=built_at)
        x = model.normalize(Preprocessing.of(model, size).image(image)[None])[0]
        assert x.shape[-1] == (size or 224)
        torch.testing.assert_close(x, timm.data.create_transform(**config)(image))


def test_the_models_published_at_another_radius_are_robustbenchs():
    host = robustbench.import_robustbench().model_zoo
    for data, norm, name in robustbench.PUBLISHED_RADII:
        models = host.model_dicts[host.enums.BenchmarkDataset(data)]
        assert name in models[host.enums.ThreatModel(norm)]
    names = [name for _, _, name in robustbench.PUBLISHED_RADII]
    assert "Zhang2020Geometry" in names
    assert sum("LBGAT" in name for name in names) == 3
