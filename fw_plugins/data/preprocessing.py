"""Bringing samples to the channels, the size and the classes that a model takes, once."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from fw_plugins.core.checks import require_count
from fw_plugins.data.batches import in_8_bits
from fw_plugins.data.labels import Classes
from fw_plugins.errors import InputError
from fw_plugins.loading.loaded import LoadedModel
from fw_plugins.models.wrapping import input_channels
from fw_plugins.settings.values import require_plausible


@dataclass(frozen=True)
class Fit:
    transform: Callable[[Image.Image], Tensor] | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None
    array_sizes: tuple[tuple[int, int], ...] = ()
    """If the user named no size: those at which the model takes an array as it is."""
    classes: Classes | None = None
    """The model's, if they have names."""

    @classmethod
    def to(cls, model: nn.Module | None, side: int | None) -> "Fit":
        if side is not None:
            require_count("size", side)
            require_plausible("size", side)
        size = None if side is None else (side, side)
        if isinstance(model, LoadedModel) and model.shape is not None:
            channels, own = model.shape[0], model.shape[1:]
            if side is None:
                return cls(model.transform, channels, own, (own, *model.other_sizes))
            transform = model.transform_at(side) if model.transform_at else model.transform
            return cls(transform, channels, size)
        transform = model.transform if isinstance(model, LoadedModel) else None
        return cls(transform, input_channels(model), size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker can import neither a lambda nor a model file that was named by path."""
        return _rebuilt, (cloudpickle.dumps(vars(self)),)

    def image(self, image: Image.Image | Tensor) -> Tensor:
        """A tensor is in [0, 1]. It keeps its precision, unless a transform needs 8 bits."""
        if isinstance(image, Tensor):
            if self.transform is None:
                is_grey = self.channels == 1
                x = functional.rgb_to_grayscale(image) if is_grey else image.expand(3, -1, -1)
                return self._resized(x)
            return self.image(functional.to_pil_image((image * 255).round().byte()))
        image = in_8_bits(image).convert("L" if self.channels == 1 else "RGB")
        return self._resized((self.transform or functional.to_tensor)(image))

    def array(self, x: Tensor) -> Tensor:
        """An array holds the very values that eps is measured on, so only ``size`` resizes it."""
        x = x / 255 if x.dtype == torch.uint8 else x
        if x.ndim == 2 and self.channels is not None:
            x = x[None]
        if x.ndim != 3:
            return x
        if x.shape[0] == 1 and self.channels == 3:
            x = x.expand(3, -1, -1)
        if not self.array_sizes:
            return self._resized(x)
        if x.shape[1:] not in self.array_sizes:
            height, width = self.array_sizes[0]
            raise InputError(
                f"The inputs are {x.shape[2]}x{x.shape[1]}, but the model was made for "
                f"{width}x{height}. Add --size {height} to resize them, so that eps applies to the "
                f"resized image, or --size {x.shape[1]} to run the model at their size."
            )
        return x

    def describe(self, x: Tensor, *, is_image: bool) -> str:
        """What was done to make ``x``, for the report."""
        shape = "x".join(map(str, x.shape))
        if is_image and self.transform is not None:
            steps = getattr(self.transform, "transforms", [self.transform])
            words = (getattr(step, "__name__", None) or repr(step) for step in steps)
            return f"{', '.join(words)}, giving {shape}"
        if self.size is not None and (is_image or not self.array_sizes):
            return f"bilinear resize and centre crop to {shape}, where the size differs"
        return f"none, the inputs are {shape}"

    def _resized(self, x: Tensor) -> Tensor:
        if self.size is None or x.shape[1:] == self.size:
            return x
        resized = functional.resize(x, [max(self.size)], antialias=True).clamp(x.min(), x.max())
        cropped: Tensor = functional.center_crop(resized, list(self.size))
        return cropped


def _rebuilt(state: bytes) -> Fit:
    return Fit(**pickle.loads(state))
