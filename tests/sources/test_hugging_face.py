"""The libraries are imported inside the tests, so that only one test process pays for them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights

from fw_plugins import evaluate, load_data, load_model, tasks
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.labels import ClassNames, imagenet_ids

NAMES = ["ant", "cab, taxi", "sea lion"]
MOMENTS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
QUICK = {"eps": 0.01, "effort": "quick", "progress": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A small ViT's folder, a data set that orders its classes otherwise, and the right result."""
    import datasets
    import transformers

    folder = tmp_path_factory.mktemp("hf")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(
        num_hidden_layers=1,
        num_attention_heads=1,
        id2label=dict(enumerate(NAMES)),
        initializer_range=0.5,
        **sizes,
    )
    torch.manual_seed(0)
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8}, **MOMENTS)
    for part in (network, processor):
        part.save_pretrained(folder / "model")
    pixels = np.random.default_rng(0).integers(256, size=(10, 12, 14, 3), dtype=np.uint8)
    images = list(map(Image.fromarray, pixels))
    x = processor(images, return_tensors="pt")["pixel_values"]
    y = network(x).logits.argmax(1)
    y[0] = (y[0] + 1) % 3
    expected = evaluate(network, (x, y), normalization=tuple(MOMENTS.values()), **QUICK)
    assert 0 < expected.robust_accuracy < expected.clean_accuracy == pytest.approx(0.9)
    labels = datasets.ClassLabel(names=["Sea_Lion", "taxi", "ant"])
    features = datasets.Features({"img": datasets.Image(), "animal": labels})
    data = datasets.Dataset.from_dict({"img": images, "animal": (2 - y).tolist()}, features)
    datasets.DatasetDict(train=data.select([0]), test=data).save_to_disk(folder / "saved")
    data.to_parquet(folder / "hub" / "data" / "test-00000-of-00001.parquet")
    return folder, data, expected


@pytest.mark.parametrize("form", ["object", "streamed", "hub"])
def test_a_model_and_a_data_set_give_the_result_of_their_tensors(saved, form):
    folder, data, expected = saved
    model = load_model(folder / "model")
    if form == "streamed":
        data = data.rename_column("animal", "label").to_iterable_dataset()
    elif form == "hub":
        data = load_data(folder / "hub", model)
    result = evaluate(model, data, **QUICK)
    assert torch.equal(result.labels, expected.labels)
    assert torch.equal(result.robust, expected.robust)
    assert result.class_name(1) == "cab, taxi"


def test_the_command_takes_both_from_disk(saved, command):
    folder, _, expected = saved
    flags = ["--model", f"hf:{folder / 'model'}", "--data", folder / "saved"]
    code, printed, error = command("evaluate", *flags, "--eps", 0.01, "--effort", "quick")
    assert code == 0, error
    assert printed.splitlines()[:4] == str(expected).splitlines()[:4]


def test_what_would_be_evaluated_wrongly_is_refused(saved, tmp_path):
    folder, data, _ = saved
    model = load_model(folder / "model")
    with pytest.raises(ValueError, match="own resizing and normalisation"):
        evaluate(model.network, data.rename_column("animal", "label"), **QUICK)
    with pytest.raises(ValueError, match="normalised twice"):
        evaluate(model, data, normalization=tuple(MOMENTS.values()), **QUICK)
    model.network.vit.save_pretrained(tmp_path)
    model.transform.processor.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no weights for classifier"):
        load_model(tmp_path)


def test_the_hubs_shards_under_a_configs_name(saved, tmp_path):
    data = saved[1]
    for split, rows in {"train": [0], "test": [1, 2, 3]}.items():
        data.select(rows).to_parquet(tmp_path / "mnist" / f"{split}-00000-of-00001.parquet")
    assert load_data(tmp_path).labels == list(data["animal"])[1:4]
    data.to_parquet(tmp_path / "other" / "test-00000-of-00001.parquet")
    with pytest.raises(ValueError, match="several data sets, in mnist/, other/"):
        load_data(tmp_path)


@pytest.mark.parametrize("order", [None, "numeric", "alphabetical"])
def test_class_order_holds_for_a_data_set(order):
    import datasets

    class Grey(torch.nn.Module):
        def forward(self, x):
            return -((x.flatten(1).mean(1, True) * 255 - 20 * torch.arange(12)) ** 2)

    names = sorted(map(str, range(12)))  # as the imagefolder builder sorts them
    data = datasets.Dataset.from_dict(
        {"image": [Image.new("L", (4, 4), 20 * int(n)) for n in names], "label": list(range(12))},
        datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)}),
    )
    expected = list(range(12) if order == "alphabetical" else map(int, names))
    assert load_data(data, Grey(), class_order=order).labels == expected


def test_a_task_chooses_the_head(saved, tmp_path):
    import transformers

    x = torch.rand(2, 3, 8, 8)
    encoder = load_model(saved[0] / "model", task=tasks.Similarity(0.5))
    classifier = load_model(saved[0] / "model")
    assert torch.allclose(classifier.network.classifier(encoder(x)), classifier(x).logits)

    sizes = {"hidden_sizes": [4], "depths": [1], "sr_ratios": [1], "num_attention_heads": [1]}
    config = transformers.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=4, **sizes)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    segmenter = load_model(tmp_path, task=tasks.Segmentation())
    assert (segmenter.shape, segmenter(x).logits.shape) == ((3, 8, 8), (2, 2, 2, 2))


def test_a_processor_that_gives_no_pixels_is_named(tmp_path):
    import transformers

    sizes = {"vocab_size": 3, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    network = transformers.ImageGPTForImageClassification(transformers.ImageGPTConfig(**sizes))
    network.save_pretrained(tmp_path)
    clusters = [[-1.0] * 3, [1.0] * 3]
    transformers.ImageGPTImageProcessor(clusters=clusters).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="into input_ids, not into pixels"):
        load_model(tmp_path)


@torch.no_grad()
def test_a_pretrained_model_answers_as_its_own_pipeline_does(shared):
    import transformers

    root, model = shared / "data" / "imagenet_sample", load_model("hf:microsoft/resnet-50")
    pipeline = transformers.pipeline("image-classification", "microsoft/resnet-50", device="cpu")
    folder = ImageFolder(root)
    first = next(as_dataset(folder, model).chunks(2))
    for x, (path, _) in zip(first.x, folder.samples, strict=False):
        [own] = pipeline(path, top_k=1)
        share, answer = model(x[None]).logits.softmax(1).max(1)
        assert model.class_names[int(answer)] == own["label"]
        assert float(share) == pytest.approx(own["score"], abs=1e-4)
    assert ClassNames(model.class_names).agree_with(ResNet18_Weights.DEFAULT.meta["categories"])
    # ImageFolder numbers these 100 WordNet ids from 0 to 99.
    assert [imagenet_ids()[label] for label in first.y] == folder.classes[:2]
