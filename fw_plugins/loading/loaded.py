"""What a model source is asked for, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError


@dataclass(frozen=True)
class ModelRequest:
    name: str
    """What follows the source's name and the colon."""
    weights: dict[str, Tensor] | None
    """The user's own. They are loaded afterwards, so the source need not fetch any."""
    folder: Path
    classes: int | None
    """Those of the data that the model is about to be trained on."""
    size: int | None
    data: str | None
    norm: Norm | None


class Normalize(nn.Module):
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
        shape = (-1, *[1] * (sample.ndim - 1))
        return sample * self.std.view(shape) + self.mean.view(shape)


class LoadedModel(nn.Module):
    """Takes inputs that are not normalised. Weight files belong to the bare ``network``."""

    def __init__(
        self,
        network: nn.Module,
        *,
        normalize: Normalize | None = None,
        transform: Callable[[Image], Tensor] | None = None,
        shape: tuple[int, int, int] | None = None,
        wordnet_ids: Sequence[str] | None = None,
        data: str | None = None,
        norm: Norm = "Linf",
        eps: float | None = None,
        published_eps: float | None = None,
        transform_at: Callable[[int], Callable[[Image], Tensor]] | None = None,
        other_sizes: Sequence[tuple[int, int]] = (),
        class_names: Sequence[str] | Sequence[int] | None = None,
        file_digest: str = "",
    ) -> None:
        """``transform`` makes an image into a [0, 1] tensor of ``shape``.

        ``wordnet_ids`` are the classes, where they are not ImageNet's usual 1,000. ``data``,
        ``norm`` and ``eps`` are the benchmark that the model was made for, and ``published_eps`` is
        the radius of its published figure, where that differs. ``transform_at`` gives the transform
        for another side, and ``other_sizes`` are those that the model was also made for. The data's
        labels are matched to ``class_names``. ``file_digest`` tells apart the files of models whose
        weights torch cannot see.
        """
        super().__init__()
        self.network, self.normalize = network, normalize
        self.transform, self.shape, self.wordnet_ids = transform, shape, wordnet_ids
        self.data, self.norm, self.eps, self.published_eps = data, norm, eps, published_eps
        self.transform_at, self.other_sizes = transform_at, other_sizes
        self.class_names, self.file_digest = class_names, file_digest

    def input_of(self) -> Callable[[Image], Tensor]:
        """What makes an image into an input. ``evaluate`` asks for it, and for ``samples_of``."""
        from fw_plugins.data.preprocessing import Fit  # which imports this module

        return Fit.to(self, None).image

    def samples_of(self, data: object) -> object:
        from fw_plugins.data.named import load_data

        return load_data(data, self)

    @property
    def about(self) -> dict[str, str]:
        """What a report should say of it."""
        facts = {}
        if self.normalize is not None:
            facts["model's normalisation"] = self.normalize.extra_repr()
        if self.published_eps is not None:
            facts["published"] = f"The published figure is at {self.norm} {self.published_eps:g}."
        return facts

    def forward(self, x: Tensor) -> object:
        return self.network(x if self.normalize is None else self.normalize(x))
