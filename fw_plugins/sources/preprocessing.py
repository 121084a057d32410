"""The preprocessing that brings images and arrays to the channels and the size of a model."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from fw_plugins.core.checks import require_count
from fw_plugins.data.batches import in_8_bits
from fw_plugins.errors import InputError
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.wrapping import input_channels
from fw_plugins.settings.values import require_plausible
from fw_plugins.sources.samples import VOID


@dataclass(frozen=True)
class Preprocessing:
    """Everything that is done to a sample before the attack. Normalisation is the model's job.

    Attributes:
        transform: The model's own function from an image to a tensor in [0, 1], if it has one.
        channels: The number of channels that the model takes, if that is known.
        size: The height and the width to resize and crop to, if any.
        array_sizes: If the user named no size, those at which the model takes an array as it is.
        reduces_labels: Whether a mask counts its classes from 1, and has 0 for no class.
    """

    transform: Callable[[Image.Image], Tensor] | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None
    array_sizes: tuple[tuple[int, int], ...] = ()
    reduces_labels: bool = False

    @classmethod
    def of(cls, model: nn.Module | None, side: int | None = None) -> "Preprocessing":
        """Return the preprocessing for ``model``, at its own size or for squares of ``side``."""
        if side is not None:
            require_count("size", side)
            require_plausible("size", side)
        size = None if side is None else (side, side)
        if not isinstance(model, LoadedModel):
            return cls(None, input_channels(model), size)
        own = cls(model.transform, input_channels(model), size, (), model.reduces_labels)
        if model.shape is None:
            return own
        own, own_size = replace(own, channels=model.shape[0]), model.shape[1:]
        if side is None:
            return replace(own, size=own_size, array_sizes=(own_size, *model.other_sizes))
        return replace(own, transform=model.transform_at(side)) if model.transform_at else own

    def for_masks(self) -> "Preprocessing":
        """Return the plain resize and crop, since a mask could not follow a model's transform."""
        return replace(self, transform=None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker can import neither a lambda nor a model file that was named by path.
        return _rebuilt, (cloudpickle.dumps(vars(self)),)

    def image(self, image: Image.Image | Tensor) -> Tensor:
        """Return the input for a PIL image, or for a deeper one as a tensor in [0, 1]."""
        if isinstance(image, Tensor):
            if self.transform is not None:  # which takes only 8 bits
                return self.image(functional.to_pil_image((image * 255).round().byte()))
            is_grey = self.channels == 1
            x = functional.rgb_to_grayscale(image) if is_grey else image.expand(3, -1, -1)
            return self._resized(x)
        image = in_8_bits(image).convert("L" if self.channels == 1 else "RGB")
        return self._resized((self.transform or functional.to_tensor)(image))

    def array(self, x: Tensor) -> Tensor:
        """Return the input for an array.

        An array holds the very values that eps is measured on, so it is resized only on request.

        Raises:
            InputError: If it is an image of another size than the model's.
        """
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

    def about(self, x: Tensor, *, is_image: bool) -> dict[str, str]:
        """Return what a report should say of how the input ``x`` was made."""
        shape = "x".join(map(str, x.shape))
        if is_image and self.transform is not None:
            steps = getattr(self.transform, "transforms", [self.transform])
            words = (getattr(step, "__name__", None) or repr(step) for step in steps)
            done = f"{', '.join(words)}, giving {shape}"
        elif self.size is not None and (is_image or not self.array_sizes):
            done = f"bilinear resize and centre crop to {shape}, where the size differs"
        else:
            done = f"none, the inputs are {shape}"
        return {"preprocessing": done}

    def mask(self, y: Tensor) -> Tensor:
        """Return a mask of class indices, resized and cropped as its image is."""
        if self.reduces_labels:
            y = (y.long() - 1).where((y != 0) & (y != VOID), VOID)
        if self.size is None or y.shape == self.size:
            return y
        nearest = functional.InterpolationMode.NEAREST_EXACT
        resized = functional.resize(y[None].double(), _covering(y.shape, self.size), nearest)
        cropped: Tensor = functional.center_crop(resized, list(self.size))[0]
        return cropped.long()

    def _resized(self, x: Tensor) -> Tensor:
        """Resize ``x`` until it just covers the size, and crop what sticks out."""
        if self.size is None or x.shape[1:] == self.size:
            return x
        resized = functional.resize(x, _covering(x.shape[1:], self.size), antialias=True)
        cropped: Tensor = functional.center_crop(resized.clamp(x.min(), x.max()), list(self.size))
        return cropped


def _covering(own_size: Sequence[int], size: tuple[int, int]) -> list[int]:
    """Return the smallest size of the proportions of ``own_size`` that covers ``size``."""
    (own_height, own_width), (height, width) = own_size, size
    return [
        max(height, own_height * width // own_width),
        max(width, own_width * height // own_height),
    ]


def _rebuilt(state: bytes) -> Preprocessing:
    return Preprocessing(**pickle.loads(state))
