"""What all smooth forms share: their widths during one forward pass, and the base of a stand-in.

A stand-in is a differentiable imitation of a step that is known by its inputs and outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# A step has no gradient of its own to return to, so its strength never falls below this.
LEAST_STEP_STRENGTH = 0.05

Site = tuple[str, int]
"""One step of a forward pass: its sort, and how many of that sort came before it."""


def root_mean_square(x: Tensor) -> Tensor:
    """Return the root mean square of each row, shaped to broadcast against ``x``."""
    axes = tuple(range(1, x.ndim))
    x = x.detach()
    length = torch.linalg.vector_norm(x, dim=axes, keepdim=True) if axes else x.abs()
    return torch.nan_to_num(length / x.shape[1:].numel() ** 0.5, 1, 1) + torch.finfo(x.dtype).tiny


def soft_step(x: Tensor, width: Tensor) -> Tensor:
    """Return a sigmoid that rises from 0 at ``x = -1/2`` to 1 at ``x = 1/2``."""
    return 0.5 + 0.5 * torch.tanh(x / (2 * width)) / torch.tanh(0.25 / width)


def soft_round(x: Tensor, width: Tensor) -> Tensor:
    """Return a staircase of sigmoids, which tends to ``x.round()`` as ``width`` falls to zero.

    Unlike the identity, its gradient shows where the steps are.
    """
    floor = x.detach().floor()
    return floor + soft_step(x - floor - 0.5, width)


class Smoothing:
    """The widths for one forward pass: each row's strength, times a scale from the values.

    Args:
        strength: ``[B]``. How strongly each row of the batch is smoothed.
        scales: Each step's scale as it was measured earlier. With these, the steps are relaxed in
            the forward pass too, and the relaxed model is the same function at every point.

    Attributes:
        measured: The scale that each step showed in this pass.
    """

    def __init__(self, strength: Tensor, scales: Mapping[Site, float] | None = None) -> None:
        self.strength, self.scales = strength, scales
        self.measured: dict[Site, Tensor] = {}

    def strength_for(self, x: Tensor) -> Tensor:
        """Return the strength of each entry's row, shaped to broadcast against ``x``.

        The batch may lie along any axis, as in a stack of members' scores, or be merged into the
        first axis, as in a list of image blocks.
        """
        strength, count = self.strength.to(x.dtype), len(self.strength)
        if count in x.shape:
            return strength.view(-1, *[1] * (x.ndim - 1 - x.shape.index(count)))
        if x.ndim and len(x) % count == 0:
            merged = strength[:, None].expand(-1, len(x) // count)
            return merged.reshape(-1, *[1] * (x.ndim - 1))
        return strength.mean()

    def width(self, x: Tensor) -> Tensor:
        """Return the width for a continuous operation on ``x``, which may fall to nearly zero."""
        return (self.strength_for(x) * root_mean_square(x)).clamp_min(torch.finfo(x.dtype).tiny)

    def step_width(self, x: Tensor, scale: Tensor) -> Tensor:
        """Return the width for a threshold or a choice on ``x``, whose values span ``scale``."""
        known = self._known_scale("step", scale)
        return (self.step_strength(x) * (known or scale)).clamp_min(
            torch.finfo(x.dtype).tiny ** 0.5
        )

    def step_strength(self, x: Tensor) -> Tensor:
        """Return the strength for a step on ``x``, which is never zero."""
        strength = self.strength_for(x)
        return strength.clamp_min(LEAST_STEP_STRENGTH) if self.scales is None else strength

    def rounded(self, x: Tensor, shift: float = 0.0) -> Tensor:
        """Return the smooth form of ``(x + shift).round()``. A shift of -1/2 gives the floor."""
        value = x.detach()
        # A cast that follows a rounding meets whole numbers, and must not add a second staircase.
        is_step = self._known_scale("rounding", (value - value.round()).abs().mean())
        return soft_round(x + shift, self.strength_for(x)) if is_step else x

    def _known_scale(self, sort: str, scale: Tensor) -> float | None:
        site = sort, sum(earlier == sort for earlier, _ in self.measured)
        self.measured[site] = scale
        return None if self.scales is None else self.scales.get(site)


@dataclass(frozen=True)
class Shapes:
    """The shapes of one sample before and after a step.

    Attributes:
        input: What the step takes.
        output: What it gives.
        channels_last: Its input has the channels last, as NumPy's images do.
    """

    input: torch.Size
    output: torch.Size
    channels_last: bool

    def channels_first(self, inputs: Tensor) -> Tensor:
        """Return a batch of the step's inputs, which may be flattened, with the channels first."""
        inputs = inputs.reshape(-1, *self.input)
        return inputs.movedim(-1, 1) if self.channels_last else inputs

    def flattened(self, values: Tensor) -> Tensor:
        """Undo ``channels_first``, and return the ``[B, D]`` values in the input's own order."""
        if self.channels_last:
            values = values.reshape(len(values), self.input[-1], -1).transpose(1, 2)
        return values.flatten(1)


class StandIn(nn.Module, ABC):
    """A fitted imitation of one step.

    Attributes:
        shapes: Those of the step's input and output.
        is_stepped: It has steps of its own, and so replaces the real step's values too. Otherwise
            it lends only its gradient.
    """

    is_stepped = False

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes

    @abstractmethod
    def forward(self, inputs: Tensor, smoothing: Smoothing) -> Tensor:
        """Return the relaxed step's output for a batch of its inputs."""
