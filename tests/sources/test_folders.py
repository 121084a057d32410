"""Image folders are read as their makers meant, or refused."""

import pickle
import struct
import sys
import zlib
from collections import Counter
from importlib import metadata

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import ToTensor

from fw_plugins import InputError, LoadedModel, load_data, load_model
from fw_plugins.data.labels import imagenet_ids
from fw_plugins.sources.folders import BENCHMARK_IDS

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.zeros((8, 8), np.uint8) if pixels is None else pixels).save(path, **options)


def pooled(classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))


def test_a_name_does_not_hide_a_folder_in_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        save(tmp_path / "digits" / name / "0.png")
    with pytest.warns(UserWarning, match=r"write \./digits"):
        assert len(load_data("digits")) > 2
    assert len(load_data("./digits")) == 2


@pytest.mark.parametrize(
    ("name", "dtype", "white", "is_known"),
    [
        ("a.tif", np.float32, 1, True),
        ("a.png", np.uint16, 65535, True),
        ("a.tif", np.int32, 65535, True),
        ("a.pgm", np.uint16, 65535, True),
        ("a.png", np.uint16, 4095, False),
        ("a.tif", ">u2", 1023, False),
        ("a.tif", np.int32, 255, False),
        ("a.tif", np.int32, 2**31 - 1, False),
        ("a.tif", np.float32, 255, False),
    ],
)
def test_deep_images_run_from_black_to_white(tmp_path, name, dtype, white, is_known):
    stored = (RAMP * white).astype(dtype)
    save(tmp_path / "cat" / name, stored)
    if not is_known:
        with pytest.raises(InputError, match=f"{name}.*--white"):
            load_data(tmp_path)
    x, _ = load_data(tmp_path, white=None if is_known else white)[0]
    assert np.allclose(x, np.stack([stored / white] * 3), atol=1e-6)


def test_a_dark_image_among_bright_ones_stays_dark(tmp_path):
    save(tmp_path / "a" / "dark.png", np.full((8, 8), 655, np.uint16))
    save(tmp_path / "b" / "bright.png", np.full((8, 8), 65535, np.uint16))
    assert sorted(round(float(x.mean()), 2) for x, _ in load_data(tmp_path)) == [0.01, 1]


def test_12_bit_colour_is_not_black(tmp_path):
    def write(value):
        parts = [b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0)]
        parts += [b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, 0, 0)), b"IEND"]
        framed = (struct.pack(f">I{len(p)}sI", len(p) - 4, p, zlib.crc32(p)) for p in parts)
        (tmp_path / "a" / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))

    (tmp_path / "a").mkdir()
    write(65535)
    assert load_data(tmp_path)[0][0].flatten().tolist() == [1, 0, 0]
    write(4095)
    with pytest.raises(InputError, match="16-bit colour"):
        load_data(tmp_path)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize(("tag", "turn"), [(2, np.fliplr), (6, np.rot90)])
def test_photos_are_upright(tmp_path, name, tag, turn):
    exif = Image.Exif()
    exif[274] = tag
    save(tmp_path / "a" / name, turn((RAMP[:6] * 255).astype(np.uint8)), exif=exif, quality=100)
    assert np.allclose(load_data(tmp_path)[0][0][0], RAMP[:6], atol=0.02)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training/{}", "Testing/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train2017/{}", "val2017/{}"),
        ("Train Set/{}", "TEST_DATA/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_are_not_classes(tmp_path, train, test):
    for label in ("car", "train"):
        save(tmp_path / train.format(label) / "seen.png")
        save(tmp_path / test.format(label) / "unseen.png")
    for split, name in {"train": "seen.png", "test": "unseen.png"}.items():
        data = load_data(tmp_path, split=split)
        assert data.class_names == {0: "car", 1: "train"}
        assert [file.split("/")[-1] for file in data.files] == [name] * 2


@pytest.mark.parametrize("split", ["train", "test"])
def test_classes_are_not_splits(tmp_path, split):
    for label in ("car", "test", "train"):
        save(tmp_path / label / "a.png")
    assert load_data(tmp_path, split=split).labels == [0, 1, 2]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("Training Testing", "no class"),
        ("lernen/a lernen/b pruefen/a pruefen/b", "or their subfolders"),
        ("train/steam car/estate", "a split or a class"),
        ("train/a train/b", "not exactly one is a test set"),
    ],
)
def test_layouts_that_leave_doubt_are_refused(tmp_path, folders, message):
    for folder in folders.split():
        save(tmp_path / folder / "a.png")
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)


class Nearest(nn.Module):
    def __init__(self, greys):
        super().__init__()
        self.greys = torch.as_tensor(greys)

    def forward(self, x):
        return -(x.mean((1, 2, 3))[:, None] - self.greys).abs()


@pytest.mark.parametrize("names", [range(12), range(1, 13), [f"class{n}" for n in range(12)]])
def test_numbered_folders_get_the_order_that_the_model_learned(tmp_path, names):
    for number, name in enumerate(names):
        save(tmp_path / str(name) / "a.png", np.full((8, 8), 20 * number, np.uint8))
    by_torchvision = Nearest([x.mean() for x, _ in ImageFolder(tmp_path, ToTensor())])
    by_number = Nearest(torch.arange(12) * 20 / 255)
    for order, model in {"alphabetical": by_torchvision, "numeric": by_number}.items():
        data = load_data(tmp_path, model)
        assert all(model(x[None]).argmax() == y for x, y in data)
        assert data.labels == load_data(tmp_path, class_order=order).labels


def test_too_few_numbered_folders_to_tell(tmp_path):
    for number in (2, 3, 10):
        save(tmp_path / str(number) / "a.png", np.full((8, 8), 20 * number, np.uint8))
    model = Nearest([20 * n / 255 for n in sorted(range(12), key=str)])
    with pytest.raises(InputError, match="--class-order"):
        load_data(tmp_path, model)
    assert load_data(tmp_path, model, class_order="alphabetical").labels == [2, 4, 5]


def test_a_head_for_other_classes_is_matched_or_refused(tmp_path):
    first = metadata.distribution("robustbench").locate_file(BENCHMARK_IDS).read_text().split()[0]
    save(tmp_path / "val" / first)
    ids = ["n00000001", "n00000002", *imagenet_ids()]
    model = LoadedModel(pooled(1002), wordnet_ids=ids)
    assert ids[load_data("imagenet", model, data_dir=tmp_path)[0][1]] == first[:9]
    with pytest.raises(InputError, match="the model has 21,843"):
        load_data("imagenet", pooled(21843), data_dir=tmp_path)
    with pytest.raises(InputError, match="10 classes, but the model answers with 100"):
        load_data("digits", Nearest(torch.linspace(0, 1, 100)))
    assert len(load_data("digits", Nearest(torch.linspace(0, 1, 11)))) == 400


@pytest.mark.parametrize(
    "y",
    [
        np.repeat([0, 1], [300, 100]),
        np.tile(np.repeat([1, 0], [25, 75]), 4),
        np.r_[np.arange(200) % 2, 2 + np.arange(200) % 2],
    ],
)
def test_n_keeps_each_classs_share_of_a_sorted_file(tmp_path, y):
    np.savez(tmp_path / "data.npz", x=y[:, None] / 4, y=y)
    data = load_data(tmp_path / "data.npz", n=40)
    assert Counter(label for _, label in data) == Counter(np.sort(y)[::10].tolist())
    assert all(x * 4 == label for x, label in data)
    np.savez(tmp_path / "data.npz", x=y[:, None] / 4, y=np.random.default_rng(0).permutation(y))
    assert list(load_data(tmp_path / "data.npz", n=40).rows) == list(range(40))


@pytest.mark.parametrize("stored", [(8, 32), (2, 8), (16, 32)])
def test_an_image_covers_a_wide_input_and_loses_no_more_than_it_must(tmp_path, stored):
    pixels = np.zeros(stored, np.uint8)
    pixels[:, : stored[1] // 4] = 255
    save(tmp_path / "0" / "a.png", pixels)
    x, _ = load_data(tmp_path, LoadedModel(nn.Flatten(), shape=(1, 4, 16)))[0]
    assert x.shape == (1, 4, 16)
    assert float(x.mean()) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("has_names", [False, True])
def test_imagenets_folders_for_a_model_with_a_background_class(tmp_path, first, has_names):
    for number in range(3):
        save(tmp_path / imagenet_ids()[number] / "a.png", np.full((8, 8), 50 * number, np.uint8))
    greys = torch.full((1001,), 9.0)
    greys[first : first + 3] = torch.arange(3) * 50 / 255
    names = list(ResNet18_Weights.DEFAULT.meta["categories"])
    names.insert(0 if first else 1000, "background")
    model = LoadedModel(Nearest(greys), class_names=names if has_names else None)
    data = load_data(tmp_path, model)
    assert (data.labels, data.class_names[first]) == ([first, first + 1, first + 2], "tench")
    with pytest.raises(InputError, match="which one is the background"):
        load_data(tmp_path, Nearest(greys.roll(500)))


@pytest.mark.parametrize("source", ["folder", "sorted file", "digits"])
def test_a_subset_is_the_same_however_it_is_asked_for(tmp_path, source):
    y = np.repeat([0, 1, 2], [20, 10, 10])
    np.savez(tmp_path / "sorted file.npz", x=y[:, None] / 4, y=y)
    for row, label in enumerate(y):
        save(tmp_path / "folder" / str(label) / f"{row}.png")
    spec = {"folder": tmp_path / "folder", "sorted file": tmp_path / "sorted file.npz"}
    asked, chosen = (load_data(spec.get(source, source), n=n) for n in (18, None))
    assert list(asked.rows) == list(chosen.subset(18).rows)
    assert len(asked) == 18


def test_an_array_is_resized_only_on_request():
    model = LoadedModel(nn.Sequential(pooled(10)), shape=(3, 32, 32))
    with pytest.raises(InputError, match=r"8x8.*--size 32.*--size 8"):
        load_data("digits", model)
    assert load_data("digits", model, size=32)[0][0].shape == (3, 32, 32)


def test_a_spawned_worker_gets_the_transform_of_a_model_file(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(
        "import torch, fw_plugins\n"
        "def half(): return torch.full((2, 1, 1), 0.5)\n"
        "def build():\n"
        "    return fw_plugins.LoadedModel(torch.nn.Flatten(), transform=lambda image: half())"
    )
    for label in "ab":
        save(tmp_path / "images" / label / "a.png")
    data = load_data(tmp_path / "images", load_model(f"{tmp_path / 'model.py'}:build"))
    sent = pickle.dumps(data)
    monkeypatch.delitem(sys.modules, "fw_plugins_model_model")  # which a new process lacks
    assert pickle.loads(sent)[0][0].flatten().tolist() == [0.5] * 2
