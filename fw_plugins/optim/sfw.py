"""Stochastic Frank-Wolfe as a torch optimizer."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from fw_plugins.core.checks import require_choice, require_flag, require_number
from fw_plugins.errors import InputError
from fw_plugins.optim.balls import BALLS

# Room for the rounding that a long run leaves in weights on the ball's surface.
TOLERANCE = 1e-4

Group = dict[str, Any]
WeightNorm = Literal["L2", "Linf", "L1", "spectral"]


class SFW(Optimizer):
    """An optimizer that keeps the weights inside a norm ball: Algorithms 2 and 3 of the SFW paper.

    Each parameter group has its own ball. A parameter without a gradient stays as it is, and keeps
    its part of the ball.

    Args:
        params: The parameters, or groups of them, as for any torch optimizer.
        lr: The share of the way to the oracle's vertex that a step goes, from 0 to 1.
        momentum: The weight of the earlier gradients in the direction, from 0 to below 1.
        norm: "L2", "Linf", "L1" or "spectral". The last bounds each matrix or filter apart, and
            uses Nesterov's momentum. For it, try ``lr=0.006`` and ``radius=5``.
        radius: The radius of the ball.
        per_tensor: Give each tensor a ball of its own.

    Raises:
        InputError: If a setting is out of range, or the weights start outside the ball.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        momentum: float = 0.9,
        norm: WeightNorm = "L2",
        radius: float = 300.0,
        *,
        per_tensor: bool = False,
    ) -> None:
        ball = {"norm": norm, "radius": radius, "per_tensor": per_tensor}
        super().__init__(params, {"lr": lr, "momentum": momentum, **ball})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _check_settings(group)
        _require_inside(group)
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            _check_settings(group)  # a scheduler may have changed them
            if group.get("checked_for") != (ball := [group["norm"], group["radius"]]):
                _require_inside(group)  # weights are often loaded after the optimizer is built
                group["checked_for"] = ball
        for group, weights, radius in self._balls():
            kind, momentum = BALLS[group["norm"]], group["momentum"]
            slopes = self._slopes(weights, momentum)
            if kind.looks_ahead:
                slopes = list(torch._foreach_lerp(_gradients(weights), slopes, momentum))
            kind.mix(weights, slopes, radius, float(group["lr"]))
        return loss

    @torch.no_grad()
    def gap(self) -> float:
        """Return the Frank-Wolfe gap of the present gradients. Call it between backward and step.

        It is zero only at a stationary point. For a convex loss it bounds the excess over the best.
        """
        gaps = [
            BALLS[group["norm"]].gap(weights, _gradients(weights), radius)
            for group, weights, radius in self._balls()
        ]
        if not gaps:
            raise InputError("No parameter has a gradient. Call backward() before gap().")
        return sum(gaps)

    def _balls(self) -> Iterator[tuple[Group, list[Tensor], float]]:
        """Yield each ball's group, its weights that can move, and the radius left to them."""
        for group in self.param_groups:
            for members in _members(group["params"], group["per_tensor"]):
                moving = [weight for weight in members if weight.grad is not None]
                fixed = [weight for weight in members if weight.grad is None]
                if moving:
                    yield group, moving, BALLS[group["norm"]].radius_left(group["radius"], fixed)

    def _slopes(self, weights: list[Tensor], momentum: float) -> list[Tensor]:
        """Return the directions: ``m <- beta m + (1 - beta) g``, from ``m = 0``."""
        if momentum == 0:
            return _gradients(weights)
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        averages = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(averages, _gradients(weights), 1 - momentum)
        return averages


@torch.no_grad()
def move_inside(
    params: Iterable[Tensor],
    norm: WeightNorm = "L2",
    radius: float = 300.0,
    *,
    per_tensor: bool = False,
) -> None:
    """Move weights into a ball, in place: for Linf by clamping them, and otherwise by scaling.

    Args:
        params: The weights.
        norm: "L2", "Linf", "L1" or "spectral".
        radius: The radius of the ball.
        per_tensor: Give each tensor a ball of its own.

    Raises:
        InputError: If a setting is out of range.
    """
    _check_ball(norm, radius, per_tensor)
    for members in _members(params, per_tensor):
        BALLS[norm].move_inside(members, radius)


def _members(params: Iterable[Tensor], per_tensor: bool) -> list[list[Tensor]]:
    weights = [weight for weight in params if weight.numel()]
    return [[weight] for weight in weights] if per_tensor or not weights else [weights]


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad.to_dense() for weight in weights if weight.grad is not None]


def _check_ball(norm: str, radius: float, per_tensor: bool) -> None:
    require_choice("norm", norm, BALLS)
    require_number("radius", radius)
    require_flag("per_tensor", per_tensor)
    if not 0 < radius < math.inf:
        raise InputError(f"radius must be finite and above 0, but is {radius}.")


def _check_settings(group: Group) -> None:
    _check_ball(group["norm"], group["radius"], group["per_tensor"])
    for name in ("lr", "momentum"):
        require_number(name, group[name])
    if not 0 <= group["lr"] <= 1:
        raise InputError(
            f"lr is {group['lr']}, but must be from 0 to 1: it is the share of the way to a point "
            "of the ball, and more would leave it. Try 0.1, and check any scheduler's peak."
        )
    if not 0 <= group["momentum"] < 1:
        raise InputError(f"momentum must be at least 0 and below 1, but is {group['momentum']}.")


@torch.no_grad()
def _require_inside(group: Group) -> None:
    norm, radius = group["norm"], group["radius"]
    for members in _members(group["params"], group["per_tensor"]):
        size = BALLS[norm].size(members)
        if not size <= radius * (1 + max(TOLERANCE, torch.finfo(members[0].dtype).eps)):
            raise InputError(
                f"The weights start outside the ball: their {norm} norm is {size:.4g}, and the "
                f"radius {radius:g}. Choose a larger radius, or first call fw_plugins.optim."
                f"move_inside(params, {norm!r}, {radius:g}, per_tensor={group['per_tensor']})."
            )
