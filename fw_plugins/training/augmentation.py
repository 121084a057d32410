"""Random shifts and mirroring of a whole batch, on its device."""

from typing import Literal

import torch
from torch import Tensor

from fw_plugins.errors import InputError

Augment = Literal["none", "crop", "crop-flip"]


def augmented(x: Tensor, augment: Augment) -> Tensor:
    """Return the images, each shifted by up to an eighth of its shorter side, padded with zeros."""
    margin, places = _drawn_places(x, augment)
    return _moved(x, margin, places)


def augmented_with_masks(x: Tensor, masks: Tensor, augment: Augment) -> tuple[Tensor, Tensor]:
    """Return the images and their masks, moved alike. Both repeat their edges to fill the gap."""
    if masks.shape[-2:] != x.shape[-2:]:
        raise InputError(
            f"augment moves each mask with its image, but the masks have shape "
            f"{tuple(masks.shape[1:])} and the images {tuple(x.shape[1:])}. Omit it."
        )
    margin, places = _drawn_places(x, augment)
    layers = masks.reshape(len(x), -1, *x.shape[-2:]).float()
    moved = _moved(layers, margin, places, "replicate").to(masks.dtype).view(masks.shape)
    return _moved(x, margin, places, "replicate"), moved


def _drawn_places(x: Tensor, augment: Augment) -> tuple[int, Tensor]:
    """Return the padding, and for each new pixel its place in the padded image."""
    if x.ndim != 4:
        raise InputError(
            f"augment needs images, but the inputs have shape {tuple(x.shape[1:])}. Omit it."
        )
    count, _, height, width = x.shape
    margin = min(height, width) // 8
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=x.device)
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    if augment == "crop-flip":
        columns = columns.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1))
    return margin, (rows[:, :, None] * (width + 2 * margin) + columns[:, None]).view(count, 1, -1)


def _moved(x: Tensor, margin: int, places: Tensor, mode: str = "constant") -> Tensor:
    padded = torch.nn.functional.pad(x, [margin] * 4, mode).flatten(2)
    return padded.gather(2, places.expand(-1, x.shape[1], -1)).view(x.shape)
