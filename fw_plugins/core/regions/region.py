"""The base class of all regions, and the look-up of a region by its name."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.linalg import vecdot

from fw_plugins.core.checks import require_choice
from fw_plugins.core.random import derive, uniform

Norm = str
"""The name of a region, such as "Linf", "L2" or "L1"."""

R = TypeVar("R", bound="Region")

REGIONS: dict[Norm, type["Region"]] = {}
"""Every kind of region, by its name. A subclass enters itself."""

# Room for the rounding in a float32 sum over a large image.
NORM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Region(ABC):
    """The points whose norm is at most ``eps``, and that lie between ``lower`` and ``upper``.

    Attributes:
        eps: ``[B, 1]``, the radius of each row.
        lower: ``[B, D]``, never above zero.
        upper: ``[B, D]``, never below zero.
    """

    eps: Tensor
    lower: Tensor
    upper: Tensor

    name: ClassVar[Norm]
    limit_in_words: ClassVar[str] = "the change may measure at most {eps}"
    """What the region allows. ``{value}`` stands for "pixel" or "feature"."""
    power: ClassVar[int | None] = None
    """The ``p`` of a region whose budget is ``sum(|move| ** p) <= eps ** p``."""
    is_box: ClassVar[bool] = False
    """No coordinate spends another's budget, and so each may have a radius of its own."""
    is_smooth: ClassVar[bool] = False
    """The vertex moves smoothly with the direction, so a tiny gap means that a search rests."""
    is_sparse: ClassVar[bool] = False
    """A vertex moves only a few coordinates."""
    is_convex: ClassVar[bool] = True
    """A mixture of members is a member. If not, a point is rounded before the model sees it."""
    radius_step: ClassVar[int] = 0
    """The least difference between two radii that allow other points: 1 where eps is a count."""
    has_places: ClassVar[bool] = False
    """It is a union of boxes that are few enough to be visited one by one."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            REGIONS[cls.name] = cls

    @abstractmethod
    def norm(self, point: Tensor) -> Tensor:
        """Return each point's length, ``[..., B, 1]``."""

    @abstractmethod
    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        """Return the member ``v`` that maximises ``<v, direction>``: the linear oracle.

        The result is a new tensor. Where the direction is zero, it equals ``point``.
        """

    @classmethod
    def reach(cls, eps: Tensor) -> Tensor:
        """Return how far a single coordinate can move within the radius ``eps``."""
        return eps

    @classmethod
    def rounded_down(cls, eps: Tensor) -> Tensor:
        """Return the least radius that allows the same points as ``eps``."""
        return eps

    @classmethod
    def within(cls: type[R], eps: Tensor, lower: Tensor, upper: Tensor) -> R:
        """Cut a ball by a box that holds zero. Sides may be infinite; a mask sets both to zero."""
        reach = cls.reach(eps)
        return cls(eps, lower.maximum(-reach), upper.minimum(reach))

    @classmethod
    def around(
        cls: type[R],
        clean: Tensor,
        eps: Tensor,
        lower: Tensor,
        upper: Tensor,
        shape: torch.Size,
        options: Hashable,
    ) -> R:
        """Return the region around a batch of samples. A kind with more fields fills them here.

        This may run inside a step, so it must read nothing back from the device.

        Args:
            clean: ``[B, D]``, the samples, in the model's units.
            eps: The radii.
            lower: The box, as in ``within``.
            upper: Its other side.
            shape: The shape of one sample.
            options: What else the threat says. All rows share it, so it must not be a dataclass
                that holds tensors: those would be taken to have a row for each sample.
        """
        return cls.within(eps, lower, upper)

    @classmethod
    def variant(cls, words: str) -> type["Region"] | None:
        """Return the kind that these words after the name ask for, or None if there is none."""
        return None

    @classmethod  # noqa: B027
    def require_settings(cls, eps: Tensor, width: float) -> None:
        """Raise an ``InputError`` if these radii, or bounds this far apart, make no sense."""

    @classmethod  # noqa: B027
    def require_shape(cls, shape: torch.Size) -> None:
        """Raise an ``InputError`` if the region has no meaning for samples of this shape."""

    @classmethod
    def covering_radius(cls, widths: Tensor) -> float:
        """Return the radius that reaches all over a box with these ``[1, D]`` side lengths."""
        return float(cls(widths[:, :1], -widths, widths).norm(widths))

    @property
    def radius(self) -> Tensor:
        """``[B, 1]``, also where each coordinate has its own ``eps``."""
        return self.eps if self.eps.shape[-1] == 1 else self.eps.amax(-1, keepdim=True)

    @property
    def may_wait(self) -> bool:
        """Whether a loop may read values to stop early. That suits a CPU, and stalls a GPU."""
        return self.eps.is_cpu

    def resized(self: R, eps: Tensor) -> R:
        """Return the part of the region that lies within a smaller radius."""
        reach = self.reach(eps)
        lower, upper = self.lower.maximum(-reach), self.upper.minimum(reach)
        return replace(self, eps=eps, lower=lower, upper=upper)

    def contains(self, point: Tensor, slack: float = 0.0) -> Tensor:
        """Return whether each point lies in the ball, give or take rounding and ``slack``.

        The box is not tested here. A feasible set tests it on the model's own inputs, exactly.
        """
        limit = self.radius * (1 + NORM_TOLERANCE)
        return (self.norm(point) <= (limit + slack if slack else limit))[..., 0]

    def pull_inside(self, point: Tensor) -> Tensor:
        """Return a member close to ``point``, which may come from a larger region or a mixture."""
        point = point.clamp(self.lower, self.upper)
        length = self.norm(point)
        return point * torch.where(length > self.radius, self.radius / length, 1.0)

    def farthest(self, direction: Tensor) -> Tensor:
        """Return the oracle's vertex as seen from the centre."""
        return self.vertex(direction, torch.zeros_like(direction))

    def along(self, direction: Tensor) -> Tensor:
        """Return the member that lies at the distance eps along ``direction``, cut by the box."""
        return (direction * (self.eps / self.norm(direction))).clamp_(self.lower, self.upper)

    def unit_step(self, direction: Tensor) -> Tensor:
        """Return the move of length 1 that projected gradient ascent takes along ``direction``."""
        return (direction / self.norm(direction)).nan_to_num(0, 0, 0)

    def projected_step(self, point: Tensor, direction: Tensor, size: float) -> Tensor:
        """Return the point after a step of projected gradient ascent, of ``size`` times eps."""
        point = point + size * self.eps * self.unit_step(direction)
        if not self.is_box:  # onto the ball first, and then into the bounds, as the papers do
            point = self.unit_step(point) * self.norm(point).minimum(self.eps)
        return self.pull_inside(point)

    def random_move(self, noise: Tensor) -> Tensor:
        """Return a member at the distance eps, given noise of either sign, which it may change."""
        return self.along(noise.sign_().to(self.lower))

    def steer(
        self, mean: Tensor, gradient: Tensor, momentum: float, step: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the direction and the size of a Frank-Wolfe step that ends at a member.

        Args:
            mean: What the earlier gradients add up to. It is updated in place.
            gradient: The new gradient.
            momentum: The weight of the earlier ones.
            step: ``[B]``, the number of steps so far.
            size: The size that the step rule gives.
        """
        if momentum == 0:
            return gradient, size
        update_momentum(mean, gradient, momentum, step)
        return mean, size

    def growth_rate(self, direction: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
        """Return how fast the peak of ``<v, direction>`` grows with the radius, ``[B]``.

        Args:
            direction: The linear function.
            vertex: Where it peaks within ``radius``.
            radius: ``[B]``, at most this region's own.
        """
        free = direction * self._can_grow(direction, vertex)
        endless = torch.full_like(free, torch.inf)
        unit_ball = self.within(torch.ones_like(radius[:, None]), -endless, endless)
        return vecdot(unit_ball.farthest(free), free)  # type: ignore[no-any-return]

    def _can_grow(self, direction: Tensor, vertex: Tensor) -> Tensor:
        """Flag the coordinates that the data's bounds leave free. The ball's side is no bound."""
        room = self.upper.where(direction > 0, -self.lower)
        return (vertex.abs() < room) | (room >= self.reach(self.eps))

    def random_point(self, seed: Tensor) -> Tensor:
        """Return a member for each of the ``[B]`` seeds."""
        shares = uniform(seed, self.lower.shape[1]).to(self.lower)
        return self.pull_inside(self.lower.lerp(self.upper, shares))

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        """Return a member that differs from ``point`` mainly on a block, as Square tries them.

        Args:
            point: A member.
            block: +1 or -1 on the block's coordinates, and elsewhere 0.
            seed: One for each point.
        """
        length = random_share(seed, point.dtype) * self.eps
        return self.pull_inside(point + block * (length / self.norm(block)))

    def add_move(self, point: Tensor, direction: Tensor, share: Tensor) -> Tensor:
        """Return ``point`` with a move along ``direction``, on coordinates where it is zero.

        The move gets the budget that is left, and at least a part of it all that grows with
        ``share``, a random number from 0 to 1. The result may still need ``pull_inside``.
        """
        power = self.power or 2
        used = (self.norm(point) / self.eps).nan_to_num(0) ** power
        given = (1 - used).maximum(share**4)
        point = point * ((1 - given) / used).nan_to_num(0).clamp_max(1) ** (1 / power)
        length = self.eps * given ** (1 / power)
        return point + direction * (length / self.norm(direction).clamp_min(1e-12))


def region_named(norm: Norm) -> type[Region]:
    """Return the kind of region that a name stands for. Words after the name choose a variant.

    Raises:
        InputError: If there is no such region.
    """
    name, _, words = norm.partition(" ") if isinstance(norm, str) else ("", "", "")
    if words and name in REGIONS and (variant := REGIONS[name].variant(words)):
        return variant
    require_choice("norm", norm, REGIONS)
    return REGIONS[norm]


def order_of(norm: Norm) -> int:
    """Return the place of a norm in the one order in which a union takes them.

    Raises:
        InputError: If there is no such region.
    """
    region_named(norm)
    return list(REGIONS).index(norm if norm in REGIONS else norm.partition(" ")[0])


def random_share(seed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a share between 1/20 and 1 for each seed, even on a log scale."""
    share: Tensor = 20.0 ** -uniform(derive(seed, 0), 1).to(dtype)
    return share


def update_momentum(direction: Tensor, gradient: Tensor, momentum: float, step: Tensor) -> None:
    """Set ``m <- beta m + (1 - beta) g``, rescaled to a mean so that the gap keeps its units."""
    if momentum == 0:
        direction.copy_(gradient)
    else:
        weight = (1 - momentum) / (1 - momentum ** (step + 1).to(gradient.dtype))
        direction.lerp_(gradient, weight[:, None])
