"""Stand-ins for a step that mixes an image's pixels outside torch, such as JPEG or a median.

Such a step is known only by its inputs and outputs. Each family of filters is fitted to those, and
the one that predicts the outputs best takes the step's place. A new family is one more ``Filter``
in ``_filters``.
"""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor, nn
from torch.nn import functional

from fw_plugins.bpda.smoothing import Shapes, Smoothing, StandIn, soft_round

# Filters are compared on a corner of this size, of this many images.
CORNER, IMAGES = 64, 4
# A filter replaces a simpler one only if it leaves at most this share of that one's error.
CLEAR_GAIN = 0.5
# The identity leaves at most this share of the variance where only float rounding is in the way.
EXACT = 1e-6
MEDIAN_WINDOWS = range(2, 8)
KERNEL_SIZE = 7
# From RGB to JPEG's YCbCr, as JFIF defines it.
YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


class Filter(nn.Module, ABC):
    """A differentiable function from ``[B, C, H, W]`` images to images of the same shape."""

    is_stepped = False
    """It has steps of its own, which are relaxed in the forward pass too."""

    @abstractmethod
    def forward(self, images: Tensor, smoothing: Smoothing | None = None) -> Tensor:
        """Filter the images: exactly, or with ``smoothing`` in a relaxed form."""


class Identity(Filter):
    """The stand-in of plain BPDA, which every other has to beat."""

    def forward(self, images: Tensor, smoothing: Smoothing | None = None) -> Tensor:
        return images


class Convolution(Filter):
    """One kernel for all channels, fitted by least squares. It covers blurs and most denoisers."""

    kernel: Tensor

    def __init__(self, images: Tensor, outputs: Tensor) -> None:
        super().__init__()
        windows = _windows(_standardised(images), KERNEL_SIZE).flatten(0, -2)
        fitted = torch.linalg.lstsq(windows, _standardised(outputs).reshape(-1, 1), driver="gelsd")
        self.register_buffer("kernel", fitted.solution.view(1, 1, KERNEL_SIZE, KERNEL_SIZE))

    def forward(self, images: Tensor, smoothing: Smoothing | None = None) -> Tensor:
        planes = _padded(images, KERNEL_SIZE).flatten(0, 1)[:, None]
        return functional.conv2d(planes, self.kernel).view(images.shape)


class Median(Filter):
    """A median filter, as in spatial smoothing (Xu et al., 2018).

    Its relaxed form spreads the gradient over the pixels whose values are near the median.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor, smoothing: Smoothing | None = None) -> Tensor:
        windows = _windows(images, self.size)
        median = windows.detach().sort().values[..., self.size**2 // 2, None]
        if smoothing is None:
            return median[..., 0]
        distance = (windows.detach() - median).abs()
        weights = (-distance / smoothing.width(distance)).softmax(-1)
        return (weights * windows).sum(-1)


class Jpeg(Filter):
    """Baseline JPEG with relaxed rounding of its coefficients (after Shin and Song, 2017).

    Args:
        quality: From 1 to 100, as libjpeg counts.
        subsampling: By how much the colours are shrunk, down and across. None codes each channel
            as a grey image.
        peak: The value of white.
        offset: What the cast to bytes adds on average: -1/2 if it truncates.
    """

    is_stepped = True
    tables: Tensor
    cosines: Tensor
    to_ycbcr: Tensor
    to_rgb: Tensor

    def __init__(
        self, quality: int, subsampling: tuple[int, int] | None, peak: float, offset: float = 0.0
    ) -> None:
        super().__init__()
        self.quality, self.subsampling, self.peak, self.offset = quality, subsampling, peak, offset
        index = torch.arange(8.0)
        cosines = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) / 2
        cosines[0] /= math.sqrt(2)
        self.register_buffer(
            "tables", torch.tensor(_tables(quality), dtype=torch.float32).view(2, 8, 8)
        )
        self.register_buffer("cosines", cosines)
        self.register_buffer("to_ycbcr", torch.tensor(YCBCR))
        self.register_buffer("to_rgb", self.to_ycbcr.inverse())

    def forward(self, images: Tensor, smoothing: Smoothing | None = None) -> Tensor:
        height, width = images.shape[2:]
        values = images * (255 / self.peak) + self.offset - 128
        values = functional.pad(values, (0, -width % 16, 0, -height % 16), "replicate")
        if self.subsampling is None:
            values = self._coded(values, self.tables[0], smoothing)
        else:
            values = torch.einsum("ij,njhw->nihw", self.to_ycbcr, values)
            luma = self._coded(values[:, :1], self.tables[0], smoothing)
            chroma = functional.avg_pool2d(values[:, 1:], self.subsampling)
            chroma = self._coded(chroma, self.tables[1], smoothing)
            chroma = functional.interpolate(chroma, luma.shape[2:], mode="bilinear")
            values = torch.einsum("ij,njhw->nihw", self.to_rgb, torch.cat([luma, chroma], 1))
        return (values[..., :height, :width] + 128).clamp(0, 255)

    def _coded(self, planes: Tensor, table: Tensor, smoothing: Smoothing | None) -> Tensor:
        blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
        levels = self.cosines @ blocks @ self.cosines.T / table
        if smoothing is None:
            levels = levels.round()
        else:
            levels = soft_round(levels, smoothing.strength_for(levels))
        blocks = self.cosines.T @ (levels * table) @ self.cosines
        return torch.reshape(blocks.transpose(3, 4), planes.shape)


class Filtered(StandIn):
    """A filter, followed by the normalisation of each channel that best matches the real step.

    Attributes:
        error: The share of the outputs' variance that it failed to predict.
    """

    slope: Tensor
    shift: Tensor

    def __init__(self, shapes: Shapes, inner: Filter, images: Tensor, outputs: Tensor) -> None:
        super().__init__(shapes)
        self.inner, self.is_stepped = inner, inner.is_stepped
        predicted, axes = inner(images), (0, 2, 3)
        correlation = (_standardised(predicted) * _standardised(outputs)).mean(axes, keepdim=True)
        self.error = float((1 - correlation.square()).mean())
        self.register_buffer("slope", correlation * _deviation(outputs) / _deviation(predicted))
        self.register_buffer("shift", (outputs - self.slope * predicted).mean(axes, keepdim=True))

    def forward(self, inputs: Tensor, smoothing: Smoothing) -> Tensor:
        filtered = self.inner(self.shapes.channels_first(inputs), smoothing)
        return torch.addcmul(self.shift, self.slope, filtered).reshape(-1, *self.shapes.output)


def fit_filter(shapes: Shapes, inputs: Tensor, outputs: Tensor) -> Filtered | None:
    """Return the filter that predicts a step's outputs best, or None if they are no images.

    Args:
        shapes: How the step's input and output are laid out.
        inputs: A batch of its inputs, on the host.
        outputs: What it made of them.
    """
    images = shapes.channels_first(inputs)
    is_flattened = outputs.shape[1:] == (images[0].numel(),) and images.shape[1] in (1, 3)
    if images.ndim != 4 or not (images.shape == outputs.shape or is_flattened):
        return None
    peak = 255.0 if images.max() > 2 else 1.0
    outputs = outputs.reshape(images.shape)
    images, outputs = (part[:IMAGES, :, :CORNER, :CORNER] for part in (images, outputs))
    fitted = partial(Filtered, shapes, images=images, outputs=outputs)
    best = fitted(Identity())
    if best.error > EXACT:
        for candidate in _filters(images, outputs, peak, lambda inner: fitted(inner).error):
            if (other := fitted(candidate)).error < CLEAR_GAIN * best.error:
                best = other
    return best


def _filters(
    images: Tensor, outputs: Tensor, peak: float, error: Callable[[Filter], float]
) -> Iterator[Filter]:
    """Yield the best filter of each family, the simplest family first."""
    yield Convolution(images, outputs)
    yield min(map(Median, MEDIAN_WINDOWS), key=error)
    forms = [(2, 2), (1, 1), (1, 2), None] if images.shape[1] == 3 else [None]
    best = min(
        (Jpeg(quality, form, peak) for form in forms[:2] for quality in range(1, 101)), key=error
    )
    yield min(
        (Jpeg(best.quality, form, peak, offset) for form in forms for offset in (0, -0.5)),
        key=error,
    )


@cache
def _tables(quality: int) -> list[list[int]]:
    """Return libjpeg's quantisation tables for luma and for chroma."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=quality)
    return list(JpegImageFile(io.BytesIO(file.getvalue())).quantization.values())


def _deviation(images: Tensor) -> Tensor:
    return images.std((0, 2, 3), correction=0, keepdim=True).clamp_min(1e-12)


def _standardised(images: Tensor) -> Tensor:
    return (images - images.mean((0, 2, 3), keepdim=True)) / _deviation(images)


def _padded(images: Tensor, size: int) -> Tensor:
    """An even window reaches further up and left, as SciPy's does."""
    return functional.pad(images, (size // 2, (size - 1) // 2) * 2, "replicate")


def _windows(images: Tensor, size: int) -> Tensor:
    return _padded(images, size).unfold(2, size, 1).unfold(3, size, 1).flatten(-2)
