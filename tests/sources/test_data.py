import struct
from collections import Counter
from importlib import metadata

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import networks
from fw_plugins import load_data
from fw_plugins.data.labels import imagenet_ids
from fw_plugins.sources.folders import BENCHMARK_IDS


def save(path, mode="RGB", colour="red", size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path)


def classifier(classes):
    return nn.Sequential(networks.colours(), nn.Linear(3, classes))


def test_odd_images_and_stray_files_are_ordinary(tmp_path):
    for name, mode in {"a.JPG": "CMYK", "b.PNG": "RGBA", "c.png": "P", "deep/d.bmp": "RGB"}.items():
        save(tmp_path / "red" / name, mode)
    save(tmp_path / "grey" / "a.png", "L", "#808080")
    Image.fromarray(np.full((8, 8), 0x8080, np.uint16)).save(tmp_path / "grey" / "b.png")
    save(tmp_path / ".ipynb_checkpoints" / "a.png")
    for stray in ("notes.txt", "red/Thumbs.db", "red/._a.JPG"):
        (tmp_path / stray).write_text("not an image")
    data = load_data(tmp_path, classifier(2))
    assert (len(data), data.class_names) == (6, {0: "grey", 1: "red"})
    for x, label in data:
        assert x.mean((1, 2)).tolist() == pytest.approx([[0.5] * 3, [1, 0, 0]][label], abs=0.02)


def test_a_subset_is_spread_over_the_classes(tmp_path):
    for index in range(30):
        save(tmp_path / "abc"[index % 3] / f"{index}.png")
    assert Counter(label for _, label in load_data(tmp_path, n=6)) == {0: 2, 1: 2, 2: 2}


def test_folder_names_find_the_models_classes(tmp_path):
    from timm.data import ImageNetInfo

    assert imagenet_ids() == ImageNetInfo().label_names()
    for folder in ("ids/n01440764", "ids/n15075141", "numbers/2", "numbers/10"):
        save(tmp_path / folder / "a.png")
    some = load_data(tmp_path / "ids", classifier(1000))
    assert (some.labels, some.class_names[0]) == ([0, 999], "tench")
    assert load_data(tmp_path / "ids", classifier(2)).labels == [0, 1]
    assert load_data(tmp_path / "numbers", classifier(12)).labels == [10, 2]
    with pytest.raises(ValueError, match="2 class folders, but the model has 10 classes"):
        load_data(tmp_path / "ids", classifier(10))


def test_an_unreadable_image_and_one_of_another_size_are_named(tmp_path):
    save(tmp_path / "a" / "good.png")
    save(tmp_path / "a" / "large.png", size=(20, 12))
    with pytest.raises(ValueError, match=r"large\.png is 20x12.*--size"):
        list(load_data(tmp_path))
    assert {x.shape for x, _ in load_data(tmp_path, size=6)} == {(3, 6, 6)}
    (tmp_path / "a" / "torn.png").write_bytes((tmp_path / "a" / "good.png").read_bytes()[:45])
    with pytest.raises(ValueError, match=r"torn\.png cannot be read"):
        list(load_data(tmp_path, size=6))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "store",
    [
        lambda x, y: {"x": x / 255, "y": y},
        lambda x, y: {"x": np.asfortranarray(x), "y": np.eye(3)[y]},
        lambda x, y: {"images": x.transpose(0, 2, 3, 1), "labels": y[:, None]},
        lambda x, y: {"x_test": x, "y_test": y, "x_train": x[:1], "y_train": y[:1]},
    ],
)
def test_npz_layouts(tmp_path, write, store):
    x, y = (
        np.random.default_rng(0).integers(256, size=(9, 3, 8, 8), dtype=np.uint8),
        np.arange(9) % 3,
    )
    write(tmp_path / "data.npz", **store(x, y))
    data = load_data(tmp_path / "data.npz")
    torch.testing.assert_close(data[7][0], torch.tensor(x[7]) / 255)
    inputs, labels = zip(*DataLoader(data, 2, num_workers=2), strict=True)
    torch.testing.assert_close(torch.cat(inputs), torch.tensor(x) / 255)
    assert torch.cat(labels).tolist() == y.tolist()


def test_bad_npz_files_are_named_and_never_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]), y=[0, 1])
    np.savez(tmp_path / "keys.npz", pictures=[0])
    (tmp_path / "torn.npz").write_bytes((tmp_path / "keys.npz").read_bytes()[:60])
    causes = {
        "objects": "is not a whole.*allow_pickle",
        "keys": "has no x and y.*but pictures",
        "torn": "is not a whole.*zip",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}.npz {cause}"):
            load_data(tmp_path / f"{name}.npz")


def test_mnist_by_name_from_torchvisions_folder(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split, count in {"train": 3, "t10k": 2}.items():
        images = struct.pack(">4i", 2051, count, 28, 28) + b"\xff" * (784 * count)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + b"\7" * count
        )
    test = load_data("mnist", data_dir=tmp_path)
    assert (len(test), len(load_data("mnist", split="train", data_dir=tmp_path))) == (2, 3)
    assert torch.equal(test[1][0], torch.ones(1, 28, 28))
    assert test[1][1] == 7


def test_robustbenchs_imagenet_images_in_its_order(tmp_path):
    files = metadata.distribution("robustbench").locate_file(BENCHMARK_IDS).read_text().split()
    with pytest.raises(ValueError, match="--data-dir"):
        load_data("imagenet", data_dir=tmp_path)
    for file in files[:3]:
        save(tmp_path / "val" / file)
    assert len(load_data("imagenet", data_dir=tmp_path)) == 5000
    labels = [label for _, label in load_data("imagenet", n=3, data_dir=tmp_path)]
    assert [imagenet_ids()[label] for label in labels] == [file[:9] for file in files[:3]]
