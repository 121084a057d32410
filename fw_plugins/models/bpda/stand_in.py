"""A stand-in: a differentiable imitation of a step that is known by its inputs and outputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fw_plugins.models.bpda.smoothing import Smoothing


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
