"""A model's call with smoothed ReLUs, in a form that ``torch.compile`` can trace and fuse."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fw_plugins.bpda.rules import RULES
from fw_plugins.bpda.smoothing import Smoothing


class _Smoothed(TorchFunctionMode):
    """Gives the operations of the kind "relu" the gradients of their smooth forms."""

    def __init__(self, strength: Tensor) -> None:
        super().__init__()
        self.smoothing = Smoothing(strength)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("relu", "relu_") and args[0].requires_grad:
            x, value = args[0], args[0].detach()
            result = value.relu() + (value / self.smoothing.width(x)).sigmoid() * (x - value)
            return x.copy_(result) if name == "relu_" or kwargs.get("inplace") else result
        real = func(*args, **kwargs)
        if (
            name in ("max_pool2d", "leaky_relu")
            and not kwargs.get("inplace")
            and real.requires_grad
        ):
            smooth = RULES[name][0].smooth(self.smoothing, *args, **kwargs)
            assert isinstance(smooth, Tensor)
            return real.detach() + (smooth - smooth.detach())
        return real


def smoothed_call(module: nn.Module, inputs: Tensor, strength: Tensor | None) -> object:
    """Return a module's answer. Given each row's ``strength``, its ReLUs' gradients are smooth."""
    if strength is None:
        return module(inputs)
    with _Smoothed(strength):
        return module(inputs)
