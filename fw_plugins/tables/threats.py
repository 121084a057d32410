"""What a threat means for a table: the space of its rows, and which of its columns can change."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import as_tensor, require_finite
from fw_plugins.core.devices import HOST
from fw_plugins.errors import InputError, listing
from fw_plugins.problem.feasible_set import Space
from fw_plugins.problem.threat import Threat
from fw_plugins.tables.constraints import Limits
from fw_plugins.tables.space import TableSpace

WITHOUT_ROOM = "whole numbers that may move by less than 1, and so stay"

FREE_CATEGORIES = "categories that may change"
FIXED_CATEGORIES = "categories that stay, unless category_changes is set"


def constrained_space(
    threat: Threat, plain: Space, limits: Limits, x: Tensor, movable: Tensor | None
) -> TableSpace:
    """Return the part of a space that a threat's constraints allow.

    Args:
        threat: A threat with constraints.
        plain: Its space without them.
        limits: Its constraints by position.
        x: The clean rows.
        movable: 0 where a value must not change, or None.

    Raises:
        InputError: If a row is unfit, or the region cannot do with the moving columns' bounds.
    """
    assert threat.constraints is not None
    space = TableSpace(plain, threat.constraints, limits)
    rows = x.detach().to(HOST, plain.low.dtype)
    require_finite(rows)
    limits.require_rows(rows.numpy(), *(bound[0].numpy() for bound in space.bounds))
    moves = torch.from_numpy(limits.is_free & ~limits.is_category)
    moves &= True if movable is None else (movable > 0).any(0).cpu()
    width = float(space.widths.where(moves, 0.0).max())
    threat.kind.require_settings(as_tensor("eps", threat.eps), width)
    return space


def constraint_facts(threat: Threat) -> dict[str, str]:
    """Return what a report should say of a threat's constraints."""
    assert threat.constraints is not None
    free, fixed, stuck = [], [], []
    if (limits := _limits(threat)) is not None:
        positions = np.flatnonzero(limits.is_category & limits.is_free).tolist()
        free = list(map(limits.name_of, positions))
        if not limits.category_changes:
            fixed = list(map(limits.name_of, np.flatnonzero(limits.is_category).tolist()))
        stuck = _without_room(limits, _reach(threat, limits))
    facts = {
        "constraints": threat.constraints.describe(),
        FREE_CATEGORIES: ", ".join(dict.fromkeys(free)),
        FIXED_CATEGORIES: ", ".join(dict.fromkeys(fixed)),
        "one-hot groups": ", ".join(threat.constraints.one_hot),
        WITHOUT_ROOM: ", ".join(stuck),
    }
    return {name: words for name, words in facts.items() if words}


def scales_by_name(threat: Threat) -> dict[str, float]:
    """Return the scale of each of a table's quantities, with 0 for those that are frozen."""
    scales: dict[str, float] = getattr(threat.scale, "by_name", {})
    if (limits := _limits(threat)) is None:
        return scales
    return {
        name: scale if limits.is_free[position] else 0.0
        for position, (name, scale) in enumerate(scales.items())
        if not limits.is_category[position]
    }


def require_free_columns(threat: Threat) -> None:
    """Refuse a threat under which none of a table's columns can change."""
    if (limits := _limits(threat)) is None:
        return
    reach = _reach(threat, limits)
    stuck = _without_room(limits, reach)
    if limits.changes_categories or np.count_nonzero(reach) > len(stuck):
        return
    cause = "Every column is frozen, has a scale of 0, or holds categories."
    if stuck:
        cause = f"These hold whole numbers, and may move by less than 1: {listing(stuck)}."
    raise InputError(
        f"The threat allows no change at all, so every row would count as robust. {cause} "
        "Raise eps or the scale, set category_changes in the constraints, or declare a column "
        'as a "number" in column_types.'
    )


def require_measured_ranges(threat: Threat) -> None:
    """Refuse a scale of "range" that would freeze a column, only because the rows are alike."""
    frozen = (
        ()
        if threat.constraints is None
        else (*threat.constraints.frozen, *threat.constraints.categories)
    )
    grouped = (
        [] if threat.constraints is None else list(chain(*threat.constraints.one_hot.values()))
    )
    alike = [n for n in getattr(threat.scale, "unmeasured", ()) if n not in (*frozen, *grouped)]
    if alike:
        raise InputError(
            f'All these rows have the same {listing(alike)}, so scale="range" would freeze '
            'that. Give the training table as scale="range:FILE", give the scales by name, '
            "or list the column under frozen in the constraints."
        )


def _limits(threat: Threat) -> Limits | None:
    """Return the constraints by position, if a table has said what its columns are."""
    if threat.constraints is None or not threat.columns:
        return None
    return threat.constraints.limits(len(threat.columns))


def _reach(threat: Threat, limits: Limits) -> NDArray[Any]:
    """Return how far each quantity may move in the row where it may move the farthest."""
    scale = as_tensor("scale", 1.0 if threat.scale is None else threat.scale).cpu().double()
    reach = threat.kind.reach(as_tensor("eps", threat.eps).cpu().double().max()) * scale
    reach = torch.atleast_2d(reach.nan_to_num(0)).amax(0)
    return np.where(limits.is_free & ~limits.is_category, reach.numpy(), 0)


def _without_room(limits: Limits, reach: NDArray[Any]) -> list[str]:
    """Return the columns of whole numbers that are free to move, but by less than 1."""
    is_stuck = limits.holds_integers & (reach > 0) & (reach < 1 - 1e-6)
    return [name for name, flag in zip(limits.names, is_stuck, strict=True) if flag]
