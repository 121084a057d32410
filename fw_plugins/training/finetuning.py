"""Which weights of a model are trained, how fast, and by which optimizer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fw_plugins.core.checks import require_flag, require_number
from fw_plugins.errors import InputError, InputTypeError


def parameter_groups(
    model: nn.Module,
    lr: float,
    *,
    freeze: str | Sequence[str] = (),
    head_only: bool = False,
    head_lr: float | None = None,
    layer_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Freeze parts of a model, and return the rest as parameter groups for a torch optimizer.

    A layer is a block of a stack, such as a residual or a transformer block, or a module outside
    the stacks. Layers count in the order in which the model defines them, and the last is the
    head. Weights that are frozen already, as ``peft`` leaves them, stay so. The trainer keeps the
    statistics of a frozen BatchNorm as they are.

    Args:
        model: The model. The ``requires_grad`` of each weight that is frozen is switched off.
        lr: The learning rate. With ``layer_decay``, that of the head.
        freeze: Names of modules or weights to freeze, with wildcards: ``["conv1", "layer[12]"]``.
            The prefix that a wrapper adds, as ``load_model``'s or ``peft``'s does, may be left out.
        head_only: Whether to freeze all but the head.
        head_lr: Another rate for the head alone. A new head needs a higher one than the rest.
        layer_decay: Each layer's rate is this share of the next one's (Clark et al., 2020).

    Returns:
        The groups, each with ``params`` and ``lr``. The head's comes first.

    Raises:
        InputError: If a pattern matches no weight, or nothing is left to train.
    """
    require_number("lr", lr, 0)
    require_number("head_lr", lr if head_lr is None else head_lr, 0)
    require_flag("head_only", head_only)
    if layer_decay is not None:
        require_number("layer_decay", layer_decay)
        if not 0 < layer_decay <= 1:
            raise InputError(
                f"layer_decay must be above 0 and at most 1, but is {layer_decay}. Try 0.75."
            )
    layers = _layers(model)
    frozen = _matching(model, [freeze] if isinstance(freeze, str) else freeze)
    if head_only:
        frozen |= {weight for layer in layers[:-1] for weight in layer}
    trained = dict.fromkeys(w for w in model.parameters() if w.requires_grad and w not in frozen)
    if not trained:
        raise InputError("Every weight of the model is frozen. Leave some to train.")
    for weight in frozen:
        weight.requires_grad_(False)
    if layer_decay is None and head_lr is None:
        return [{"params": list(trained), "lr": lr}]
    by_rate: dict[float, list[nn.Parameter]] = {}
    for depth, layer in enumerate(reversed(layers)):
        rate = head_lr if depth == 0 and head_lr is not None else lr * (layer_decay or 1) ** depth
        by_rate.setdefault(rate, []).extend(weight for weight in layer if weight in trained)
    return [{"params": weights, "lr": rate} for rate, weights in by_rate.items() if weights]


def _matching(model: nn.Module, patterns: Sequence[str]) -> set[nn.Parameter]:
    """Return the weights that a pattern names, or that lie in a module that it names."""
    if not (isinstance(patterns, Sequence) and all(isinstance(p, str) for p in patterns)):
        raise InputTypeError(f"freeze must be a list of names, but is {patterns!r:.60}.")
    found: set[nn.Parameter] = set()
    for pattern in patterns:
        for module in _unwrapping(model):
            weights = dict(module.named_parameters(remove_duplicate=False))
            if names := [name for name in weights if _is_named(name, pattern)]:
                found.update(weights[name] for name in names)
                break
        else:
            parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in weights))
            raise InputError(
                f"freeze names {pattern!r}, which matches no weight of the model. Their names "
                f"begin with {parts:.200}, and * stands for any text."
            )
    return found


def _is_named(weight: str, pattern: str) -> bool:
    return fnmatchcase(weight, pattern) or fnmatchcase(weight, f"{pattern}.*")


def _unwrapping(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module, and then each one inside it that still holds all of its weights."""
    yield module
    children = list(filter(_has_weights, module.children()))
    if len(children) == 1 and not list(module.parameters(recurse=False)):
        yield from _unwrapping(children[0])


def _layers(model: nn.Module) -> list[list[nn.Parameter]]:
    """Return each layer's weights, from the input to the head. A shared weight counts once."""
    layers: list[list[nn.Parameter]] = []
    seen: set[nn.Parameter] = set()
    for part in _parts(model):
        weights = [weight for weight in part if weight not in seen]
        seen.update(weights)
        if layers and all(weight.ndim < 2 for weight in weights):
            layers[-1] += weights  # a normalisation belongs to the layer that it follows
        elif weights:
            layers.append(weights)
    return layers


def _parts(module: nn.Module) -> Iterator[list[nn.Parameter]]:
    yield list(module.parameters(recurse=False))
    children = [child for child in module.children() if _has_weights(child)]
    for child in children:
        is_container = isinstance(child, nn.Sequential | nn.ModuleList)
        if is_container or len(children) == 1 or any(map(_is_stack, child.modules())):
            yield from _parts(child)
        else:
            yield list(child.parameters())


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    """Return whether the module is a list with several blocks of one class."""
    if not isinstance(module, nn.Sequential | nn.ModuleList):
        return False
    blocks = (block for block in module if any(map(_has_weights, block.children())))
    return any(count > 1 for count in Counter(map(type, blocks)).values())


def inner_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Return the trained matrices and filters between the first layer and the last.

    Embeddings, the filters of a single channel and the strided shortcuts are left out too.
    """
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.Embedding
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    outer = {weight for layer in layers[:1] + layers[-1:] for weight in layer.parameters()}
    for layer in layers:
        is_shortcut = isinstance(layer, nn.modules.conv._ConvNd) and max(
            layer.kernel_size
        ) == 1 < max(layer.stride)
        if is_shortcut or isinstance(layer, nn.Embedding):
            outer.update(layer.parameters())
    weights = dict.fromkeys(w for layer in layers for w in layer.parameters() if w not in outer)
    return [w for w in weights if w.requires_grad and w.ndim > 1 and w.shape[1] > 1]
