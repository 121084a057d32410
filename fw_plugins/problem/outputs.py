"""From whatever a model returns to a ``[B, classes]`` tensor of scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fw_plugins.errors import InputTypeError


def find_scores(output: object, count: int) -> Tensor:
    """The one tensor in ``output`` that can be the class scores of ``count`` samples."""
    if isinstance(output, Mapping):
        parts = [output["logits"]] if "logits" in output else list(output.values())
    elif hasattr(output, "logits"):
        parts = [output.logits]
    else:
        parts = list(output) if isinstance(output, tuple | list) else [output]

    per_sample = [
        part
        for part in parts
        if isinstance(part, Tensor) and part.is_floating_point() and _holds_scores(part, count)
    ]
    candidates = [part for part in per_sample if part.numel() > count] or per_sample
    if len(candidates) == 1:
        return candidates[0].reshape(count, -1)
    problem = "several tensors that could be" if candidates else "nothing that can be"
    seen = ", ".join(
        f"{part.dtype} {tuple(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
        for part in parts
    )
    raise InputTypeError(
        f"The model's output holds {problem} the logits of {count} samples: {seen}. "
        "Wrap the model so that it returns one float tensor of shape (samples, classes)."
    )


def _holds_scores(tensor: Tensor, count: int) -> bool:
    if tensor.ndim == 0:  # squeeze() on the single logit of a single sample
        return count == 1
    if tensor.ndim == 1 and count == 1:  # squeeze() on a single sample's logits
        return True
    return len(tensor) == count and tensor.numel() == tensor.shape[:2].numel()


def looks_like_probabilities(scores: Tensor) -> bool:
    slack = max(1e-3, 4 * torch.finfo(scores.dtype).eps)
    return bool((scores >= 0).all() and ((scores.float().sum(1) - 1).abs() <= slack).all())


def log_probabilities(scores: Tensor) -> Tensor:
    return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


class SquashTap(TorchFunctionMode):
    """Catch what goes into a model's last softmax or sigmoid.

    A confident softmax rounds to 0 and 1, and no logarithm brings its gradient back. And only
    the sigmoid itself tells a single probability from a single logit.
    """

    logits: Tensor | None = None
    squashed: Tensor | None = None

    def __init__(self, rows: int) -> None:
        """``rows`` counts any padding too."""
        super().__init__()
        self.rows = rows

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid", "log_softmax"):
            self.logits, self.squashed = args[0], result
        return result

    def explains(self, scores: Tensor) -> bool:
        """Whether ``scores`` are what came out of the caught call."""
        if self.squashed is None or self.squashed.numel() != self.rows * scores.shape[1]:
            return False
        squashed = self._like(self.squashed, scores).to(scores.dtype)
        return torch.equal(squashed, scores) or torch.equal(squashed.exp(), scores)

    def logits_of(self, scores: Tensor) -> Tensor:
        assert self.logits is not None
        return self._like(self.logits, scores)

    def _like(self, caught: Tensor, scores: Tensor) -> Tensor:
        return caught.reshape(self.rows, -1)[: len(scores)]
