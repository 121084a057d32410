"""The source ``timm:NAME``, for a model of timm's with its own normalisation and input size."""

from functools import partial
from typing import Any

from torchvision.transforms import Compose

from fw_plugins.errors import InputError, suggestion
from fw_plugins.hosts import extra_command, require_host
from fw_plugins.models.loaded import LoadedModel, Normalize
from fw_plugins.sources.requests import ModelRequest

require_host("timm", "timm")

import timm
from timm.data import (
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_model_data_config,
)

Config = dict[str, Any]
OLDER_HUB = "huggingface-hub<2"


def load(request: ModelRequest) -> LoadedModel:
    """Load the model that ``request`` names, with its published weights unless it brings any."""
    network = _create(request)
    stated = network.pretrained_cfg
    has_own_head = network.num_classes == stated.get("num_classes")
    # timm's test size holds for the weights that it publishes, not for those tuned here.
    is_published = has_own_head and request.classes is None
    configs = [resolve_model_data_config(network, use_test_size=t) for t in (False, is_published)]
    config = configs[-1] if request.size is None else _config_at(configs, request.size)
    subset = (
        infer_imagenet_subset(network) if has_own_head and network.num_classes != 1000 else None
    )
    return LoadedModel(
        network,
        normalize=Normalize(config["mean"], config["std"]),
        transform=_transform(config),
        transform_at=partial(_transform_at, configs),
        shape=tuple(config["input_size"]),
        other_sizes=[tuple(configs[0]["input_size"][1:])] if request.size is None else [],
        wordnet_ids=subset and ImageNetInfo(subset).label_names(),
    )


def _config_at(configs: list[Config], side: int) -> Config:
    """Return the data settings for ``side``. The test crop goes only with the test size."""
    trained, tested = configs
    config = tested if side == tested["input_size"][-1] else trained
    return config | {"input_size": (config["input_size"][0], side, side)}


def _transform_at(configs: list[Config], side: int) -> Any:
    return _transform(_config_at(configs, side))


def _transform(config: Config) -> Any:
    """Return timm's resize and crop, but not the normalisation, which is inside the attack."""
    return Compose(create_transform(**config).transforms[:-1])


def _create(request: ModelRequest) -> Any:
    name = request.name
    if ":" not in name and name not in timm.list_pretrained() + timm.list_models():
        near = suggestion(name, timm.list_pretrained() + timm.list_models())
        raise InputError(f"timm has no model {name!r}.{near or ' See timm.list_pretrained().'}")
    config = None if ":" in name else timm.models.get_pretrained_cfg(name)
    options: dict[str, Any] = {"num_classes": _stored_classes(request, config) or request.classes}
    if request.label_kind == "embedding" and not _stored_classes(request, config):
        options["num_classes"] = 0
    if request.size is not None and getattr(config, "fixed_input_size", False):
        options["img_size"] = request.size
    try:
        return timm.create_model(name, pretrained=request.weights is None, **options)
    except (OSError, RuntimeError, ValueError, KeyError, AssertionError) as error:
        if "pip install huggingface_hub" in str(error):  # which is installed, but too new
            raise InputError(
                f"timm {timm.__version__} cannot fetch weights with this release of "
                f"huggingface_hub. Install an older one: {extra_command('timm', OLDER_HUB)}"
            ) from None
        raise InputError(
            f"timm cannot fetch the weights of {name} ({' '.join(str(error).split())[:160]}). "
            "Check the name and the network, or pass a local file as --weights."
        ) from None


def _stored_classes(request: ModelRequest, config: Any) -> int | None:
    """Return the number of classes of the head in the user's weights, if there is one."""
    heads = getattr(config, "classifier", None) or ()
    endings = tuple(f".{head}.weight" for head in ([heads] if isinstance(heads, str) else heads))
    weights = (request.weights or {}).items()
    found = [(len(name), len(value)) for name, value in weights if f".{name}".endswith(endings)]
    return min(found)[1] if found else None
