"""The feasible set of a table's rows: a ball, cut down to the rows that ``Constraints`` allow.

The set is not convex. The searches move in its hull, and ``inputs`` rounds each point to a row of
the set, so the model sees no other. Nothing here reads a value back from a device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fw_plugins.core.devices import upload
from fw_plugins.core.regions import Region
from fw_plugins.problem.feasible_set import FeasibleBatch, FloatGrid, Space, longest_share
from fw_plugins.tables.columns import EMPTY
from fw_plugins.tables.constraints import Constraints, Limits

# A mixture of rows is rounded to a change of category if that has at least this weight in it.
LEAST_WEIGHT = 0.25
# The shares of its terms by which a rule's sum may miss its limit, through rounding.
INEQUALITY_ERROR, EQUALITY_ERROR = 1e-14, 1e-9


class OneHotGroups:
    """The one-hot groups of a table, of which only ``changes`` may change in a row.

    Attributes:
        members: ``[D, G]``, 1 where a column belongs to a group.
        is_member: ``[D]``, whether it belongs to any.
        can_be_zero: ``[G]``, whether all 0 is one of a group's categories.
    """

    def __init__(self, limits: Limits, like: Tensor) -> None:
        self.changes = min(limits.category_changes, len(limits.groups))
        self._key = self.changes, tuple(map(tuple, limits.groups)), tuple(limits.can_be_zero)
        members = np.zeros((len(limits.names), len(limits.groups)))
        for number, group in enumerate(limits.groups):
            members[group, number] = 1
        self.members = upload(torch.from_numpy(members).to(like.dtype), like.device)
        self.is_member = self.members.any(1)
        can_be_zero = torch.tensor(limits.can_be_zero, dtype=torch.bool, device="cpu")
        self.can_be_zero = upload(can_be_zero, like.device)
        # Each group's columns. A short group repeats some of them.
        longest = max(map(len, limits.groups), default=0)
        columns = np.array([np.resize(group, longest) for group in limits.groups], np.int64)
        self._columns = upload(torch.from_numpy(columns), like.device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OneHotGroups) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def sums(self, values: Tensor) -> Tensor:
        """Return the sum of ``[..., D]`` values over each group."""
        return values.where(self.is_member & (values != EMPTY), 0.0) @ self.members

    def spread(self, values: Tensor) -> Tensor:
        """Return ``[..., G]`` values for each column of their group, and 0 for the others."""
        return values.to(self.members.dtype) @ self.members.T

    def best_changes(self, gains: Tensor, zero_gains: Tensor, region: Region) -> Tensor:
        """Return the move to the best other category, in the groups where that gains the most.

        Args:
            gains: What it is worth to move a group's 1 to each column. Only gains above 0 count.
            zero_gains: What it is worth to make each group all 0.
            region: Its box is -1 at each 1 that may leave, and 1 at each column that it may go to.
        """
        leaving = region.lower.where(self.is_member, 0.0)
        best, place = gains.where(region.upper > 0, 0.0)[..., self._columns].max(-1)
        zero_gains = zero_gains.where(self.can_be_zero & (self.sums(leaving) < 0), 0.0)
        top, groups = best.maximum(zero_gains).topk(self.changes)
        is_chosen = torch.zeros_like(best).scatter(-1, groups, (top > 0).to(best.dtype))
        targets = self._columns.expand(*place.shape, -1).gather(-1, place[..., None])[..., 0]
        moves = leaving * self.spread(is_chosen)
        return moves.scatter_add(-1, targets, is_chosen * (best >= zero_gains))


@dataclass(frozen=True)
class BallAndCategories(Region):
    """A ball for the quantities, and beside it a few changes of one-hot groups, which cost no eps.

    Attributes:
        ball: The region of the quantities. It holds the other columns at zero.
        groups: The groups.
    """

    ball: Region
    groups: OneHotGroups

    # The traits of the geometry are the ball's.
    power: ClassVar[Any] = property(attrgetter("ball.power"))
    is_box: ClassVar[Any] = property(attrgetter("ball.is_box"))
    is_smooth: ClassVar[Any] = property(attrgetter("ball.is_smooth"))
    is_sparse: ClassVar[Any] = property(attrgetter("ball.is_sparse"))

    def _quantities(self, point: Tensor) -> Tensor:
        return point.masked_fill(self.groups.is_member, 0)

    def _joined(self, quantities: Tensor, categories: Tensor) -> Tensor:
        return categories.where(self.groups.is_member, quantities)

    def norm(self, point: Tensor) -> Tensor:
        return self.ball.norm(self._quantities(point))

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        """Return the ball's vertex, with the best other column in each of the best groups."""
        groups, own = self.groups, direction.where(self.groups.is_member, 0.0)
        of_leaving = groups.sums(own * self.lower)
        changes = groups.best_changes(own + groups.spread(of_leaving), of_leaving, self)
        quantities = self.ball.vertex(self._quantities(direction), self._quantities(point))
        return self._joined(quantities, changes.where(own.any(-1, keepdim=True), point))

    def resized(self, eps: Tensor) -> "BallAndCategories":
        ball = self.ball.resized(eps)
        lower, upper = self._joined(ball.lower, self.lower), self._joined(ball.upper, self.upper)
        return replace(self, eps=eps, lower=lower, upper=upper, ball=ball)

    def pull_inside(self, point: Tensor) -> Tensor:
        quantities = self.ball.pull_inside(self._quantities(point))
        return self._joined(quantities, point.clamp(self.lower, self.upper))

    def along(self, direction: Tensor) -> Tensor:
        quantities = self.ball.along(self._quantities(direction)).nan_to_num(0)
        return self._joined(quantities, self.farthest(direction))

    def growth_rate(self, direction: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
        return self.ball.growth_rate(self._quantities(direction), self._quantities(vertex), radius)

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        changed = self.ball.random_change(self._quantities(point), self._quantities(block), seed)
        return self._joined(changed.nan_to_num(0), (point + block).clamp(self.lower, self.upper))

    def add_move(self, point: Tensor, direction: Tensor, share: Tensor) -> Tensor:
        moved = self.ball.add_move(self._quantities(point), self._quantities(direction), share)
        return self._joined(moved, point + direction.sign())


class TableSpace(Space):
    """A ``Space`` whose samples are rows under ``Constraints``.

    Attributes:
        limits: The constraints by position, on the host.
    """

    has_constraints = True

    def __init__(self, plain: Space, constraints: Constraints, limits: Limits) -> None:
        low, high = plain.bounds
        low = low.maximum(torch.from_numpy(limits.low).to(low))
        high = high.minimum(torch.from_numpy(limits.high).to(high))
        std = None if plain.std is None else plain.std.cpu()
        options = repr((constraints, constraints.categories, constraints.columns))
        super().__init__(
            plain.kind, plain.shape, plain.dtype, low, high, std, None, plain.device, options
        )
        self.limits = limits

        def on_device(values: Any, dtype: torch.dtype | None = None) -> Tensor:
            return upload(torch.as_tensor(np.array(values), dtype=dtype, device="cpu"), self.device)

        self.can_rise, self.can_fall = on_device(limits.can_rise), on_device(limits.can_fall)
        self.is_category = on_device(limits.is_category)
        self.grid = WholeGrid(FloatGrid(self.dtype), on_device(limits.holds_integers))
        self.groups = OneHotGroups(limits, self.low)
        self.changes_categories = limits.changes_categories
        self.has_ties = limits.changes_categories or bool(limits.rules)

        # Each column's categories, in rising order and padded. A quantity's are not looked at.
        longest = max([2, *map(len, limits.codes.values())])
        lists = [limits.codes.get(column) or [0, 1] for column in range(len(limits.names))]
        padded = [np.pad(codes, (0, longest - len(codes)), "edge") for codes in lists]
        self.codes = on_device(padded, low.dtype)

        self.code_counts = on_device(list(map(len, lists)))
        self.category_columns = on_device(np.flatnonzero(limits.is_category & limits.is_free))
        # A rule's sum needs float64, unless the device has none.
        wide = torch.float32 if self.device.type == "mps" else torch.float64
        self.coefficients = on_device(limits.coefficients.T, wide)
        self.rule_limits = on_device([rule.limit for rule in limits.rules], wide)
        self.is_equality = on_device([rule.is_equality for rule in limits.rules], torch.bool)
        self.is_strict = on_device([rule.is_strict for rule in limits.rules], torch.bool)
        named = set(map(limits.category_of, limits.coefficients.nonzero()[1].tolist()))
        self.is_in_rule = on_device([limits.category_of(c) in named for c in range(len(lists))])

    def around(self, clean: Tensor, eps: Tensor, mask: Tensor | None = None) -> "TableBatch":
        is_free = (clean != EMPTY) if mask is None else (clean != EMPTY) & (mask > 0)
        plain = super().around(clean, eps, (is_free & ~self.is_category).to(clean.dtype))
        lowest = self.codes.amin(1).maximum(self.low).where(self.is_category, plain.floor)
        highest = self.codes.amax(1).minimum(self.high).where(self.is_category, plain.ceiling)
        floor = lowest.minimum(clean).where(is_free & self.can_fall, clean)
        ceiling = highest.maximum(clean).where(is_free & self.can_rise, clean)

        # No column of a group can become 1 unless its present category can be left.
        groups = self.groups
        is_zero = groups.sums(clean) == 0
        is_stuck = (groups.sums(floor) > 0) | (is_zero & ~groups.can_be_zero)
        ceiling = clean.where(groups.spread(is_stuck) > 0, ceiling)

        lower, upper = floor - clean, ceiling - clean
        units = ~self.is_category if self.std is None else self.std * ~self.is_category
        region = self.kind.around(clean, eps, lower * units, upper * units, self.shape, None)
        if self.groups.changes and self.kind.is_convex:
            lower = lower.where(self.groups.is_member, region.lower)
            upper = upper.where(self.groups.is_member, region.upper)
            region = BallAndCategories(eps, lower, upper, region, self.groups)
        return TableBatch(self, region, clean, floor, ceiling, mask)

    def is_code(self, rows: Tensor) -> Tensor:
        """Flag the values of ``[..., D]`` rows that are among their column's categories."""
        values = rows.reshape(-1, rows.shape[-1]).T.contiguous()
        places = torch.searchsorted(self.codes, values).clamp_max(self.codes.shape[1] - 1)
        return (values == self.codes.gather(1, places)).T.reshape(rows.shape)

    def excess(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return by how much ``[..., D]`` rows break each rule, and the size of the rule's terms.

        The excess is minus infinity where one of the rule's cells is empty.
        """
        is_empty = rows == EMPTY
        values = rows.masked_fill(is_empty, 0).to(self.coefficients.dtype)
        excess = values @ self.coefficients - self.rule_limits
        excess = excess.abs().where(self.is_equality, excess)
        sizes = values.abs() @ self.coefficients.abs() + self.rule_limits.abs()
        lacks_a_cell = is_empty.to(values.dtype) @ self.coefficients.abs() > 0
        return excess.masked_fill(lacks_a_cell, -torch.inf), sizes

    def broken_rules(self, rows: Tensor) -> dict[str, list[int]]:
        """Return the clean rows that break each rule, by more than their rounding explains."""
        excess, sizes = self.excess(upload(rows, self.device))
        rounding = max(4 * torch.finfo(self.dtype).eps, EQUALITY_ERROR)
        is_broken = (excess > rounding * sizes) | (self.is_strict & (excess == 0))
        broken: dict[str, list[int]] = {}
        for row, number in is_broken.nonzero().tolist():
            broken.setdefault(self.limits.rules[number].text, []).append(row)
        return broken

    @property
    def guessed_columns(self) -> Sequence[str]:
        return self.limits.guessed


@dataclass(frozen=True)
class TableBatch(FeasibleBatch):
    """The rows that the constraints allow around a batch of rows.

    A point moves the quantities, and the one-hot groups if the region knows them. A category that
    is held as a code has no direction. It changes only where a point leads exactly to another code.
    """

    space: TableSpace

    def inputs(self, point: Tensor, *, exact: bool = False) -> Tensor:
        """Return the allowed row that a point rounds to. One that is not allowed moves less far."""
        space = self.space
        if not self.region.is_convex:
            point = point.where(space.is_category, self.region.pull_inside(point))
        if space.limits.rules:  # first only in the columns of the rules
            point = self._shortened(point, space.is_in_rule, self._keeps_rules)
        if self.region.is_convex and not self.region.is_box:
            point = self._shortened(point, ~space.is_category | space.is_in_rule, self._is_allowed)
        return self._stored(self._round(point))

    def admits(self, inputs: Tensor) -> Tensor:
        """Return which rows are within eps, and keep all the constraints."""
        space, rows = self.space, inputs.flatten(1).to(self.clean)
        is_changed = rows != self.clean
        is_valid = (
            space.is_code(rows).where(space.is_category, space.grid.nearest(rows) == rows)
            | ~is_changed
        )
        ones, had_one = space.groups.sums(rows), space.groups.sums(self.clean)
        is_one_hot = (ones <= 1).where(space.groups.can_be_zero, ones == had_one).all(-1)
        is_few = (is_changed & self.marks_a_change).sum(-1) <= space.limits.category_changes
        is_row = is_valid.all(-1) & is_one_hot & is_few & self._keeps_rules(rows)
        return is_row & super().admits(inputs)

    @property
    def marks_a_change(self) -> Tensor:
        """Flags for the columns of which exactly one changes with each category that does."""
        groups = self.space.groups
        had_one = groups.spread(groups.sums(self.clean)) > 0
        return self.space.is_category & ~(had_one & (self.clean == 0))

    def _move(self, flat: Tensor) -> Tensor:
        moved = super()._move(flat)
        if self.region.power == 0:  # where the budget counts columns, it counts categories too
            return (
                ((flat != self.clean) & self.marks_a_change)
                .to(moved.dtype)
                .where(self.space.is_category, moved)
            )
        quantities = moved.masked_fill(self.space.is_category, 0)
        if isinstance(self.region, BallAndCategories):
            return moved.where(self.space.groups.is_member, quantities)
        return quantities

    def _round(self, point: Tensor) -> Tensor:
        region, categories = self.region, self.clean
        if self.space.changes_categories:
            wanted = self.clean + point
            is_allowed = (wanted >= self.floor) & (wanted <= self.ceiling)
            categories = wanted.where(self.space.is_code(wanted) & is_allowed, self.clean)
        if isinstance(region, BallAndCategories):
            gains, zero_gains = point - LEAST_WEIGHT, -region.groups.sums(point) - LEAST_WEIGHT
            hot = self.clean + region.groups.best_changes(gains, zero_gains, region)
            categories = hot.where(region.groups.is_member, categories)
        return categories.where(self.space.is_category, super()._round(point))

    def _keeps_rules(self, rows: Tensor) -> Tensor:
        space = self.space
        if not space.limits.rules:
            return rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        excess, sizes = space.excess(rows)
        rounding = max(2 * torch.finfo(space.dtype).eps, EQUALITY_ERROR)
        error = sizes * torch.where(space.is_equality, rounding, INEQUALITY_ERROR)
        is_kept = (excess < 0).where(space.is_strict, excess <= error)
        before = space.excess(self.clean)[0]
        is_no_worse = (excess <= before + error * ~space.is_strict) & (before >= 0)
        return (is_kept | is_no_worse).all(-1)

    def _is_allowed(self, rows: Tensor) -> Tensor:
        return self._is_within_eps(rows) & self._keeps_rules(rows)

    def _shortened(
        self, point: Tensor, columns: Tensor, test: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Shorten the moves of some columns as little as possible, until the row passes a test."""

        def at(share: Tensor) -> Tensor:
            return (point * share).where(columns, point)

        fits = test(self._round(point))
        if self.region.may_wait and fits.all():
            return point
        return at(longest_share(fits, point.dtype, lambda share: test(self._round(at(share)))))


@dataclass(frozen=True)
class WholeGrid:
    """Whole numbers in the columns that ``holds_integers`` flags, and ``floats`` in the others."""

    floats: FloatGrid
    holds_integers: Tensor

    def nearest(self, values: Tensor) -> Tensor:
        return self.floats.nearest(values.round().where(self.holds_integers, values))

    def farthest(self, origin: Tensor, limit: Tensor, reach: Tensor) -> Tensor:
        # With a scale of 3, eps 1 must count as 3 steps, though floats may put it just short.
        room = (limit - origin).abs().minimum(reach)
        steps = (room + (1e-6 * room).clamp_max(0.01)).floor()
        whole = origin + (limit - origin).sign() * steps
        return whole.where(self.holds_integers, self.floats.farthest(origin, limit, reach))
