"""A network together with its normalisation, its preprocessing and its names."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError

if TYPE_CHECKING:
    from fw_plugins.tables import Column


Transform = Callable[[Image], Tensor]


class Normalize(nn.Module):
    """A layer that subtracts a mean from each channel, and divides it by a standard deviation.

    Args:
        mean: One value for each channel, or one for all.
        std: As many values as ``mean`` has.

    Raises:
        InputError: If the lengths differ, or a standard deviation is not above 0.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        if len(mean) != len(std) or not all(value > 0 for value in std):
            raise InputError("mean and std need one value for each channel, with std above 0.")
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, x: Tensor) -> Tensor:
        if len(self.mean) not in (1, x.shape[1]):
            raise InputError(
                f"mean and std have {len(self.mean)} values, but the inputs {x.shape[1]} channels. "
                "Give one value for each."
            )
        shape = (-1, *[1] * (x.ndim - 2))
        return (x - self.mean.view(shape)) / self.std.view(shape)

    def extra_repr(self) -> str:
        mean, std = (",".join(f"{v:g}" for v in part.tolist()) for part in (self.mean, self.std))
        return f"mean {mean}, std {std}"

    def undo(self, sample: Tensor) -> Tensor:
        """Return one normalised sample as it was before."""
        shape = (-1, *[1] * (sample.ndim - 1))
        return sample * self.std.view(shape) + self.mean.view(shape)


class LoadedModel(nn.Module):
    """A model that takes inputs that are not normalised, and says how to make them.

    ``load_model`` returns one, and you can wrap a network of your own in one. Each argument is
    kept as an attribute of the same name.

    Args:
        network: The bare network. Weight files belong to it.
        normalize: The normalisation to apply first. It is thus inside the attack.
        transform: Makes a PIL image into a tensor in [0, 1].
        shape: The channels, the height and the width of an input.
        wordnet_ids: The WordNet id of each class, if they are not ImageNet's usual 1,000.
        data: The name of the benchmark's data set that the model was made for.
        norm: That benchmark's norm.
        eps: That benchmark's radius.
        published_eps: The radius of the model's published figure, if that differs from ``eps``.
        transform_at: Gives the transform for squares of another side.
        other_sizes: Further heights and widths that the model was made for.
        class_names: The name of each class. The data's labels are matched to them.
        columns: The names of the columns that the network takes, in its order. A table's columns
            are matched to them. A name such as job_A171 may be a one-hot column of the table's
            column job. The training data's ``columns`` also give their kinds and their ranges.
        file_digest: Tells apart the files of models whose weights torch cannot see.
        reduces_labels: Whether 0 in a mask's file means no class, and k means the class k - 1. Such
            pixels get the value 255.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        normalize: Normalize | None = None,
        transform: Transform | None = None,
        shape: tuple[int, int, int] | None = None,
        wordnet_ids: Sequence[str] | None = None,
        data: str | None = None,
        norm: Norm = "Linf",
        eps: float | None = None,
        published_eps: float | None = None,
        transform_at: Callable[[int], Transform] | None = None,
        other_sizes: Sequence[tuple[int, int]] = (),
        class_names: Sequence[str] | Sequence[int] | None = None,
        columns: Sequence[str] | Sequence["Column"] | None = None,
        file_digest: str = "",
        reduces_labels: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.normalize = normalize
        self.transform = transform
        self.shape = shape
        self.wordnet_ids = wordnet_ids
        self.data = data
        self.norm = norm
        self.eps = eps
        self.published_eps = published_eps
        self.transform_at = transform_at
        self.other_sizes = other_sizes
        self.class_names = class_names
        self.columns = columns
        self.file_digest = file_digest
        self.reduces_labels = reduces_labels

    @property
    def about(self) -> dict[str, str]:
        """What a report should say of the model."""
        facts = {}
        if self.normalize is not None:
            facts["model's normalisation"] = self.normalize.extra_repr()
        if self.published_eps is not None:
            facts["published"] = f"The published figure is at {self.norm} {self.published_eps:g}."
        return facts

    def forward(self, x: Tensor, **side_inputs: Any) -> object:
        return self.network(x if self.normalize is None else self.normalize(x), **side_inputs)
