"""The L0 region: a few pixels, or a few columns of a table, may take any value."""

from torch import Tensor

from fw_plugins.core.random import derive, uniform
from fw_plugins.core.regions.pixels import PixelRegion, top_scores


class L0Region(PixelRegion):
    """At most ``eps`` pixels change, each with all its channels."""

    name = "L0"
    limit_in_words = "at most {eps} {value}s may change, each by any amount"
    power = 0
    is_sparse = True

    # A random change replaces one pixel, or now and then up to this share of them.
    MOST_REPLACED = 0.5

    def norm(self, point: Tensor) -> Tensor:
        return self.changed(point).sum(-1, keepdim=True).to(point.dtype)

    def select(self, scores: Tensor) -> Tensor:
        return top_scores(scores, self.eps)

    def select_wider(self, scores: Tensor, factor: Tensor) -> Tensor:
        return top_scores(scores, (factor * self.eps.floor()).round())

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        """Replace a few pixels by some of the block's, as Sparse-RS does (Croce et al., 2022)."""
        share = self.MOST_REPLACED * uniform(derive(seed, 0), 1).to(point.dtype) ** 3
        keys = self._random_scores(derive(seed, 1))
        in_block = keys * (1 + self.changed(block))
        is_new = self.resized((share * self.eps).clamp_min(1)).select(in_block)
        # Unused budget is filled first, and then the pixels to give up are drawn at random.
        keeping = self._random_scores(derive(seed, 2)) + self.changed(point) + 2 * is_new
        changed = self.random_corner(derive(seed, 3)).where(self.by_value(is_new), point)
        return changed * self.by_value(self.select(keeping))
