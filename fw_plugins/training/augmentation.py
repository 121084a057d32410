"""Random shifts and mirroring of a whole batch, on its device."""

from typing import Literal

import torch
from torch import Tensor

from fw_plugins.errors import InputError

Augment = Literal["none", "crop", "crop-flip"]


def augmented(x: Tensor, augment: Augment) -> Tensor:
    """Return the images, each shifted by up to an eighth of its shorter side, padded with zeros."""
    if x.ndim != 4:
        raise InputError(
            f"augment needs images, but the inputs have shape {tuple(x.shape[1:])}. Omit it."
        )
    count, channels, height, width = x.shape
    margin = min(height, width) // 8
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=x.device)
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    if augment == "crop-flip":
        columns = columns.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1))
    places = (rows[:, :, None] * (width + 2 * margin) + columns[:, None]).view(count, 1, -1)
    padded = torch.nn.functional.pad(x, [margin] * 4).flatten(2)
    return padded.gather(2, places.expand(-1, channels, -1)).view(x.shape)
