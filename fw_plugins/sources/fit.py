"""Bringing images to the channels and the size that a model takes, once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from fw_plugins.problem.checks import require_count
from fw_plugins.sources.loaded import LoadedModel


@dataclass(frozen=True)
class Fit:
    transform: Callable[[Image.Image], Tensor] | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None

    @classmethod
    def to(cls, model: nn.Module | None, side: int | None) -> "Fit":
        if side is not None:
            require_count("size", side)
        size = None if side is None else (side, side)
        if isinstance(model, LoadedModel) and model.shape is not None:
            is_own_size = size in (None, model.shape[1:])
            return cls(
                model.transform if is_own_size else None, model.shape[0], size or model.shape[1:]
            )
        layers = () if model is None else model.modules()
        first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
        return cls(None, first.in_channels if first and first.in_channels in (1, 3) else None, size)

    def image(self, image: Image.Image) -> Tensor:
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.transform is not None:
            return self.transform(image)
        return self.array(functional.pil_to_tensor(image))

    def array(self, x: Tensor) -> Tensor:
        """An array that has the model's size already is taken as it is, with no crop."""
        x = x / 255 if x.dtype == torch.uint8 else x
        if x.ndim == 2 and self.channels is not None:
            x = x[None]
        if x.ndim != 3:
            return x
        if x.shape[0] == 1 and self.channels == 3:
            x = x.expand(3, -1, -1)
        if self.size is not None and x.shape[1:] != self.size:
            resized = functional.resize(x, [max(self.size)], antialias=True).clamp(x.min(), x.max())
            x = functional.center_crop(resized, list(self.size))
        return x
