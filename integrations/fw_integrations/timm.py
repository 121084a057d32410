"""``timm:NAME``, with the model's own normalisation and input size."""

from collections.abc import Callable
from typing import Any

from PIL.Image import Image
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.hosts import require_host
from fw_plugins.settings.reading import suggestion
from fw_plugins.sources.loaded import LoadedModel, ModelRequest, Normalize

require_host("timm", "timm")

import timm
from timm.data import (
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_model_data_config,
)


def load(request: ModelRequest) -> LoadedModel:
    network = _create(request)
    config = resolve_model_data_config(network)  # of the bare network: a wrapper's is a default
    if request.size is not None:
        config["input_size"] = (config["input_size"][0], request.size, request.size)
    has_own_head = network.num_classes == network.pretrained_cfg.get("num_classes")
    subset = (
        infer_imagenet_subset(network) if has_own_head and network.num_classes != 1000 else None
    )
    return LoadedModel(
        network,
        normalize=Normalize(config["mean"], config["std"]),
        transform=_transform(config, is_own_size=request.size is None),
        shape=tuple(config["input_size"]),
        wordnet_ids=subset and ImageNetInfo(subset).label_names(),
    )


def _transform(config: dict[str, Any], *, is_own_size: bool) -> Callable[[Image], Tensor] | None:
    """timm's resize and crop, without the normalisation, which belongs inside the attack."""
    channels = config["input_size"][0]
    plain = config | {"mean": (0.0,) * channels, "std": (1.0,) * channels}
    return create_transform(**plain) if is_own_size else None


def _create(request: ModelRequest) -> Any:
    name = request.name
    if ":" not in name and name not in timm.list_pretrained() + timm.list_models():
        near = suggestion(name, timm.list_pretrained() + timm.list_models())
        raise InputError(f"timm has no model {name!r}.{near or ' See timm.list_pretrained().'}")
    config = None if ":" in name else timm.models.get_pretrained_cfg(name)
    options: dict[str, Any] = {"num_classes": _stored_classes(request, config) or request.classes}
    if request.size is not None and getattr(config, "fixed_input_size", False):
        options["img_size"] = request.size
    try:
        return timm.create_model(name, pretrained=request.weights is None, **options)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"timm cannot fetch the weights of {name} ({' '.join(str(error).split())[:160]}). "
            "Check the network, or pass a local file as --weights."
        ) from None


def _stored_classes(request: ModelRequest, config: Any) -> int | None:
    """A fine-tuned model has its own number of classes."""
    heads = getattr(config, "classifier", None) or ()
    endings = tuple(f".{head}.weight" for head in ([heads] if isinstance(heads, str) else heads))
    weights = (request.weights or {}).items()
    found = [(len(name), len(value)) for name, value in weights if f".{name}".endswith(endings)]
    return min(found)[1] if found else None
