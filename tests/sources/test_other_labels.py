"""Masks and rows of values are read from files as they were saved."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset

from fw_plugins import InputError, LoadedModel, load_data, tasks
from fw_plugins.data.convert import as_dataset
from fw_plugins.tasks.segmentation import Segmentation

SEGMENTATION = tasks.Segmentation(ignore_index=255)
VALUES = tasks.Regression(1.0)
MASK = np.kron(np.array([[0, 1, 2, 255], [2, 0, 1, 1]], np.uint8), np.ones((4, 4), np.uint8))


def save(path, pixels, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    image.save(path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/a.png", "masks/a.png"),
        ("val/img/a.bmp", "val/labels/a_mask.png"),
        ("images/validation/city/a.png", "annotations/validation/city/a.png"),
    ],
)
def test_a_folder_of_images_with_masks(tmp_path, image, mask):
    save(tmp_path / image, MASK)
    save(tmp_path / mask, MASK, "P")
    [(_, y)] = load_data(tmp_path, task=SEGMENTATION)
    assert (y.dtype, y.tolist()) == (torch.int64, MASK.tolist())
    with pytest.raises(InputError, match="--task segmentation"):
        load_data(tmp_path)
    save((tmp_path / image).with_stem("b"), MASK)
    with pytest.raises(InputError, match=r"b\.\w+ has no mask"):
        load_data(tmp_path, task=SEGMENTATION)


@pytest.mark.parametrize("form", ["folders", "table", "npz", "hub"])
def test_a_mask_is_resized_and_cropped_as_its_image_is(tmp_path, form):
    save(tmp_path / "photos" / "a.png", MASK)
    save(tmp_path / "truth" / "a.png", MASK)
    options = {}
    if form == "folders":
        spec, options = tmp_path / "photos", {"masks": tmp_path / "truth"}
    elif form == "table":
        (spec := tmp_path / "t.csv").write_text("file,mask\nphotos/a.png,truth/a.png\n")
    elif form == "npz":
        np.savez(spec := tmp_path / "a.npz", images=MASK[None, None], masks=MASK[None])
    else:
        import datasets

        images = [Image.fromarray(MASK)]
        spec = datasets.Dataset.from_dict({"image": images, "annotation": images})
    [(x, y)] = load_data(spec, size=16, task=SEGMENTATION, **options)
    assert y.tolist() == np.kron([[1, 2], [0, 1]], np.ones((8, 8), int)).tolist()
    assert torch.allclose(x[0, 4::8, 4::8] * 255, y[4::8, 4::8].float(), atol=1e-3)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.dstack([MASK, MASK, MASK // 2]), "holds colours"),
        (MASK.T, "is 8x16, but its image is 16x8"),
        ((MASK == 1).astype(np.uint8) * 255, "second class or the pixels to ignore"),
    ],
)
def test_masks_that_leave_doubt_are_refused(tmp_path, mask, message):
    save(tmp_path / "images" / "a.png", MASK)
    save(tmp_path / "masks" / "a.png", mask)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path, task=SEGMENTATION)[0]


def test_white_is_the_second_class_where_no_pixel_is_ignored(tmp_path):
    save(tmp_path / "images" / "a.png", MASK)
    save(tmp_path / "masks" / "a.png", (MASK == 1).astype(np.uint8) * 255)
    data = load_data(tmp_path, task=tasks.Segmentation())
    assert (data[0][1].tolist(), data.class_count) == ((MASK == 1).tolist(), 2)


@pytest.mark.parametrize("label", ["wet,cold", ["cold", "wet"], None])
def test_label_columns_follow_the_models_outputs(tmp_path, label):
    (tmp_path / "t.csv").write_text("wet;a;cold\nTrue;0,5;0\nFalse;1,5;1\n")
    model = LoadedModel(nn.Linear(1, 2), class_names=["cold", "wet"])
    data = load_data(tmp_path / "t.csv", model, label=label, task=VALUES)
    assert [(x.tolist(), y.tolist()) for x, y in data] == [([0.5], [0, 1]), ([1.5], [1, 0])]
    assert data.class_names == {0: "cold", 1: "wet"}


def test_values_that_do_not_fit_are_refused():
    table = pd.DataFrame({"a": [0.5, 1], "price": [2.5, None], "kind": ["p", "q"]})
    for options, message in [
        ({"label": "price", "task": VALUES}, "row 1 .* label is missing"),
        ({"label": "kind", "task": VALUES}, "labels are numbers"),
        ({"label": ["price", "a"]}, "--task"),
    ]:
        with pytest.raises(InputError, match=message):
            load_data(table, **options)
    with pytest.raises(InputError, match="--task regression"):
        load_data(pd.DataFrame({"a": [0.5, 1], "label": [2.5, 3]}))


def test_pil_masks_from_a_torch_data_set():
    model = LoadedModel(nn.Identity(), shape=(3, 16, 16))
    image = Image.fromarray(MASK)
    for data in (Subset([(image, image)], [0]), ([image], [image])):
        chunk = next(as_dataset(data, model, task=Segmentation()).chunks())
        assert chunk.x.shape == (1, 3, 16, 16)
        assert chunk.y[0, 4::8, 4::8].tolist() == [[1, 2], [0, 1]]
