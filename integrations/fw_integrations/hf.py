"""The source ``hf:NAME``, for an image model of ``transformers`` with its processor."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import CenterCrop, Compose, Resize

from fw_plugins.errors import InputError
from fw_plugins.hosts import require_host
from fw_plugins.models.loaded import LoadedModel, Normalize
from fw_plugins.sources.requests import ModelRequest

require_host("hf", "transformers")

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSemanticSegmentation,
)

# Neither square nor a usual size, so that a processor shows all that it does.
PROBE_SIZE = (333, 301)
ROUNDING = 1e-5
# What a processor may give beside the pixels, and a model does not need for one whole image.
OPTIONAL_INPUTS = {"pixel_mask"}


class Embedding(nn.Module):
    """A backbone of ``transformers`` that returns one vector for each image."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, x: Tensor) -> Tensor:
        if hasattr(self.backbone, "get_image_features"):  # it has a tower for text too
            output = self.backbone.get_image_features(pixel_values=x)
        else:
            output = self.backbone(pixel_values=x)
        pooled = getattr(output, "pooler_output", None)
        vectors: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled
        return vectors.flatten(1)


class Reversed(Normalize):
    """The normalisation of a model that takes the blue channel first."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flip(1))

    def undo(self, sample: Tensor) -> Tensor:
        return super().undo(sample).flip(0)

    def extra_repr(self) -> str:
        return f"RGB to BGR, {super().extra_repr()}"


@dataclass(frozen=True)
class Preprocess:
    """An image processor with its normalisation undone, since that belongs inside the attack."""

    processor: Any
    normalize: Normalize

    def __call__(self, image: Image.Image) -> Tensor:
        x = self.normalize.undo(_processed(self.processor, image))
        levels = (x * 255).round() / 255
        return levels.where((x - levels).abs() < ROUNDING, x).clamp(0, 1)

    def __repr__(self) -> str:
        return f"the resize and crop of {type(self.processor).__name__}"


def load(request: ModelRequest) -> LoadedModel:
    """Load the model that ``request`` names, from the hub or a folder. None of its code is run."""
    name = request.name
    is_embedding = request.label_kind == "embedding"
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        network = _backbone(request) if is_embedding else _network(request, config)
    except InputError:
        raise
    except Exception as error:  # transformers, the hub and safetensors each have their own kinds
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} needs code of its own, which is never run unasked. If you trust it, "
                "load it in a function of yours, and name that as model.py:build."
            ) from None
        raise InputError(
            f"transformers cannot load {name} as an image model for this task "
            f"({' '.join(str(error).split()):.200}). Give its name on the hub, or a folder to "
            "which both the model and its image processor were saved with save_pretrained."
        ) from None
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    transform = _preprocess(processor, mode, name)
    channels, height, width = transform(Image.new(mode, PROBE_SIZE)).shape
    is_fixed = transform(Image.new(mode, PROBE_SIZE[::-1])).shape[1:] == (height, width)
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    return LoadedModel(
        network.float(),  # transformers 5 keeps the type in which the weights were saved
        normalize=copy.deepcopy(transform.normalize),  # which moves to the GPU with the model
        transform=transform,
        transform_at=partial(_transform_at, transform, height),
        shape=(channels, height, width) if is_fixed else None,
        class_names=names if len(names) > 1 and not is_embedding else None,
        reduces_labels=bool(getattr(processor, "do_reduce_labels", False)),
    )


def _backbone(request: ModelRequest) -> Embedding:
    backbone, found = AutoModel.from_pretrained(
        request.name, trust_remote_code=False, output_loading_info=True
    )
    missing = set() if request.weights is not None else found["missing_keys"]
    if missing and all(name.startswith("pooler.") for name in missing):
        backbone.pooler = None  # a classifier was saved without it, and reads the first token
    elif missing:
        raise InputError(f"{request.name} has no weights for {min(missing)}. Give its --weights.")
    return Embedding(backbone)


def _network(request: ModelRequest, config: Any) -> Any:
    has_other_head = config.problem_type in ("regression", "multi_label_classification")
    if has_other_head and request.label_kind == "class":
        raise InputError(
            f"{request.name} was made for {config.problem_type}, so it predicts no single class. "
            "Add the --task that fits, or name a single-label classifier."
        )
    heads = [
        len(value)
        for name, value in (request.weights or {}).items()
        if value.ndim == (4 if request.label_kind == "mask" else 2)
        and ({"classifier", "cls_classifier", "head"} & set(name.split(".")))
    ]
    config.num_labels = next(reversed(heads), request.classes or config.num_labels)
    config.return_dict = True
    gets_weights = request.weights is not None or request.classes is not None
    is_dense = request.label_kind == "mask"
    kind = AutoModelForSemanticSegmentation if is_dense else AutoModelForImageClassification
    network, found = kind.from_pretrained(
        request.name,
        config=config,
        trust_remote_code=False,
        ignore_mismatched_sizes=gets_weights,
        output_loading_info=True,
    )
    if found["missing_keys"] and not gets_weights:
        raise InputError(
            f"{request.name} has no weights for {min(found['missing_keys'])}, which would stay "
            "random. Name a model that was trained to classify, or give its --weights."
        )
    return network


def _processed(processor: Any, image: Image.Image) -> Tensor:
    inputs = processor(images=image, return_tensors="pt")
    if set(inputs) - OPTIONAL_INPUTS != {"pixel_values"}:
        raise InputError(
            f"{type(processor).__name__} turns an image into {' and '.join(inputs)}, not into "
            "pixels alone. Put that step into a model that takes [0, 1], and name it as "
            "model.py:build."
        )
    pixels: Tensor = inputs["pixel_values"][0]
    return pixels.float()


def _preprocess(processor: Any, mode: str, name: str) -> Preprocess:
    """Split a processor into its resizing and its normalisation.

    Processors scale in many ways, so the normalisation is read off what they make of colours.
    """
    black, white, red = (
        _processed(processor, Image.new(mode, PROBE_SIZE, colour)).flatten(1).median(1)[0].double()
        for colour in ("black", "white", "red")
    )
    std = 1 / (white - black)
    is_reversed = len(red) == 3 and int(((red - black) * std).argmax()) == 2
    kind = Reversed if is_reversed else Normalize
    ramp = Image.linear_gradient("L").resize(PROBE_SIZE).point(lambda level: 40 + level // 2)
    ramp = ramp.convert(mode)
    if std.isfinite().all() and (std > 0).all():
        moments = ([float(f"{v:.6g}") for v in part.tolist()] for part in (-black * std, std))
        transform = Preprocess(processor, kind(*moments))
        again = transform.normalize(transform(ramp)[None])[0]
        if torch.allclose(again, _processed(processor, ramp), atol=1e-3 / float(std.min())):
            return transform
    raise InputError(
        f"The image processor of {name} does more to the colours than a mean and a std do. Put "
        "that step into a model that takes [0, 1], and name it as model.py:build."
    )


def _transform_at(transform: Preprocess, own: int, side: int) -> Any:
    return transform if side == own else Compose([transform, Resize(side), CenterCrop(side)])
