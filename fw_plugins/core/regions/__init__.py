"""Regions: the geometry of a threat. This is the only code that knows a norm.

A region is a set of perturbations around zero, cut by a box. It holds one such set for each row
of a ``[B, D]`` batch. Points may also be ``[W, B, D]``: several for each set.

To add a norm, subclass ``Region`` with a ``name``, a ``norm``, a ``vertex`` and, if one coordinate
can move farther than eps, a ``reach``. The other methods have defaults that hold for any norm.
A set that is not convex also says so, and rounds to a member in ``pull_inside``.
"""

from fw_plugins.core.regions.balls import L1Region, L2Region, LinfRegion
from fw_plugins.core.regions.l0 import L0Region
from fw_plugins.core.regions.patch import PatchRegion
from fw_plugins.core.regions.pixels import PixelRegion
from fw_plugins.core.regions.region import (
    NORM_TOLERANCE,
    REGIONS,
    Norm,
    Region,
    order_of,
    region_named,
)

__all__ = [
    "NORM_TOLERANCE",
    "REGIONS",
    "L0Region",
    "L1Region",
    "L2Region",
    "LinfRegion",
    "Norm",
    "PatchRegion",
    "PixelRegion",
    "Region",
    "order_of",
    "region_named",
]
