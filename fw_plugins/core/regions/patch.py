"""The patch: a square or a rectangle of any content, anywhere in an image."""

import re
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.regions.pixels import PixelRegion, channel_axis, top_scores
from fw_plugins.core.regions.region import Region
from fw_plugins.errors import InputError


class PatchRegion(PixelRegion):
    """All the pixels that change lie within one window that is ``eps`` pixels high.

    The window is a square. Under a name such as "patch 2:5" its height and width have that ratio.
    Its *place* is the number of its top left pixel.
    """

    name = "patch"
    has_places = True
    limit_in_words = "a square of {eps} by {eps} {value}s may be replaced, anywhere"
    ratio: ClassVar[tuple[int, int]] = (1, 1)
    """The height to the width."""

    # The shares of the random changes that jump to any place, and that shift the patch a little.
    JUMPS, SHIFTS = 0.25, 0.15

    @classmethod
    def variant(cls, words: str) -> type[Region] | None:
        if not (match := re.fullmatch(r"([1-9]\d*):([1-9]\d*)", words)):
            raise InputError(
                f'A rectangle is named by the ratio of its height to its width, not by "{words}". '
                'For 2 rows and 5 columns, give norm="patch 2:5" and eps=2.'
            )
        return _rectangle(int(match[1]), int(match[2]))

    @classmethod
    def require_shape(cls, shape: torch.Size) -> None:
        if len(shape) not in (2, 3):
            raise InputError(
                "A patch needs images, with a height, a width and perhaps channels, but a sample "
                f'has the shape {tuple(shape)}. For a few values anywhere, use norm="L0".'
            )

    @classmethod
    def covering_radius(cls, widths: Tensor) -> float:
        return float(widths.shape[1] * cls.ratio[0])

    @property
    def image_size(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        channels = channel_axis(self.shape)
        rows, columns = (size for axis, size in enumerate(self.shape) if axis != channels)
        return rows, columns

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The window's height and width, each ``[B, 1]`` and at most the image's."""
        (rows, columns), height = self.image_size, self.eps.floor()
        width = (height * self.ratio[1] // self.ratio[0]).clamp_min(1)
        return height.clamp_max(rows), width.clamp_max(columns)

    def norm(self, point: Tensor) -> Tensor:
        """Return the least eps whose window holds all the changes."""
        changed = torch.unflatten(self.changed(point), -1, self.image_size)
        height, width = _span(changed.any(-1)), _span(changed.any(-2))
        for_width = -(-width * self.ratio[0] // self.ratio[1]) * (width > 1)
        return height.maximum(for_width).to(point.dtype)

    def window_sums(self, scores: Tensor) -> Tensor:
        """Return the sum of ``[..., B, pixels]`` scores over the window at each place.

        It is minus infinity where the window would overhang the image.
        """
        (rows, columns), (height, width) = self.image_size, self.sides
        image = torch.unflatten(scores, -1, self.image_size)
        sums = _running_sums(_running_sums(image, width).mT, height).mT
        fits_down = torch.arange(rows, device=scores.device) + height <= rows
        fits_across = torch.arange(columns, device=scores.device) + width <= columns
        return sums.where(fits_down[..., None] & fits_across[..., None, :], -torch.inf).flatten(-2)

    def window(self, place: Tensor) -> Tensor:
        """Flag the pixels of the window at each of the ``[..., B]`` places."""
        (rows, columns), (height, width) = self.image_size, self.sides
        down = torch.arange(rows, device=place.device) - place[..., None] // columns
        across = torch.arange(columns, device=place.device) - place[..., None] % columns
        in_rows, in_columns = (down >= 0) & (down < height), (across >= 0) & (across < width)
        return (in_rows[..., None] & in_columns[..., None, :]).flatten(-2)

    def place_of(self, point: Tensor) -> Tensor:
        """Return the place whose window holds the most of each point."""
        return self.window_sums(self.weights(point)).argmax(-1)

    def select(self, scores: Tensor) -> Tensor:
        return self.window(self.window_sums(scores).argmax(-1))

    def select_wider(self, scores: Tensor, factor: Tensor) -> Tensor:
        sums, (height, width) = self.window_sums(scores), self.sides
        places = top_scores(sums, factor.round()) & sums.isfinite()
        # A window covers a pixel if its place lies a little above it and to its left.
        mirrored = torch.unflatten(places.flip(-1).to(scores.dtype), -1, self.image_size)
        covering = _running_sums(_running_sums(mirrored, width).mT, height).mT
        return covering.flatten(-2).flip(-1) > 0

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        """Repaint a part of the patch, or move it, as Sparse-RS does (Croce et al., 2022)."""
        kind, share = uniform(derive(seed, 0), 2).to(point.dtype).split(1, -1)
        here, keys = self.window(self.place_of(point)), self._random_scores(derive(seed, 1))
        pivot = self.resized(self.eps.clamp_max(1)).select(keys * here)
        nearby = self.select(keys + self.pixel_count * pivot)  # any window that holds the pivot
        anywhere = self.select(self._random_scores(derive(seed, 2)))
        jumps = (kind < self.JUMPS) | ~self.changed(point).any(-1, keepdim=True)
        window = anywhere.where(jumps, nearby.where(kind < self.JUMPS + self.SHIFTS, here))
        part = self.resized((share**2 * self.eps).ceil()).select(keys * window)
        is_new = part | ~self.changed(point)
        return self._random_paint(derive(seed, 3)).where(
            self.by_value(is_new), point
        ) * self.by_value(window)

    def _random_paint(self, seed: Tensor) -> Tensor:
        """Return a corner of the bounds: for half the seeds one colour, and for the rest noise."""
        before, channels, after = self._axes
        colour = symmetric(derive(seed, 0), channels)[..., None, :, None]
        colour = colour.expand(*seed.shape, before, channels, after).flatten(-3)
        plain = self.upper.where(colour > 0, self.lower)
        return plain.where(derive(seed, 1)[..., None] % 2 == 0, self.random_corner(seed))


@cache
def _rectangle(height: int, width: int) -> type[PatchRegion]:
    class RectangleRegion(PatchRegion):
        ratio = (height, width)
        limit_in_words = (
            f"a rectangle of the shape {height}:{width}, {{eps}} {{value}}s high, may be replaced, "
            "anywhere"
        )

    RectangleRegion.name = f"patch {height}:{width}"  # afterwards, so that it stays out of REGIONS
    return RectangleRegion


def _span(flags: Tensor) -> Tensor:
    """Return the length from the first flag that is set to the last, ``[..., 1]``."""
    has_begun, has_more = flags.cumsum(-1) > 0, flags.flip(-1).cumsum(-1).flip(-1) > 0
    return (has_begun & has_more).sum(-1, keepdim=True)


def _running_sums(values: Tensor, length: Tensor) -> Tensor:
    """Sum ``[..., B, M, N]`` values over each row's next ``[B, 1]`` columns."""
    count = values.shape[-1]
    totals = torch.nn.functional.pad(values.cumsum(-1), (1, 0))
    ends = (torch.arange(count, device=values.device) + length.long()).clamp_max(count)
    return totals.gather(-1, ends[..., None, :].expand_as(values)) - totals[..., :-1]
