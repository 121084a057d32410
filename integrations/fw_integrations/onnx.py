"""The source ``onnx:FILE``.

ONNX Runtime gives every answer, and a conversion to torch gives only the gradients.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fw_plugins.bpda.intercept import with_gradient_of
from fw_plugins.errors import InputError
from fw_plugins.hosts import require_host
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.wrapping import as_array
from fw_plugins.sources.programs import digest_of, image_shape, in_batches, model_file
from fw_plugins.sources.requests import ModelRequest

require_host("onnx", "onnxruntime")
require_host("onnx", "onnx2pytorch")

import onnx
import onnx2pytorch
import onnxruntime

from fw_integrations.onnx_classifiers import Classifier, classes_of

TYPES = {
    "tensor(float)": torch.float32,
    "tensor(double)": torch.float64,
    "tensor(float16)": torch.float16,
}
HEADS = ("Softmax", "LogSoftmax", "Sigmoid")
# A conversion whose scores differ by more than this share is another model.
TOLERANCE = 0.02
# The units of the features are unknown, so the readings are compared on inputs of these sizes.
MAGNITUDES = (0.1, 1.0, 10.0, 100.0)
SAMPLES_PER_MAGNITUDE = 16


def load(request: ModelRequest) -> LoadedModel:
    """Load the ONNX file that ``request`` names."""
    path = model_file(request)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        stored = onnx.load(path)
    except Exception as error:  # the runtime's errors share no class
        raise InputError(
            f"ONNX Runtime cannot load {path} ({' '.join(str(error).split()):.200}). "
            "Export it again, and keep any .data file beside it."
        ) from None
    network = Runtime(session, stored, path)
    return LoadedModel(
        network,
        shape=image_shape(network.sizes),
        class_names=network.classes,
        # The weights may lie in a file of their own.
        file_digest=digest_of(path, (weight.raw_data for weight in stored.graph.initializer)),
    )


class Runtime(nn.Module):
    """An ONNX model as a module, which takes any number of samples with their channels first."""

    def __init__(self, session: Any, stored: Any, path: Path) -> None:
        super().__init__()
        inputs = session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in TYPES or len(inputs[0].shape) < 2:
            kinds = ", ".join(f"{one.name}: {one.type} {one.shape}" for one in inputs)
            raise InputError(
                f"{path} takes {kinds}. Export a model whose one input is a batch of floats."
            )
        self.session, self.name, self.dtype = session, inputs[0].name, TYPES[inputs[0].type]
        rows, *self.sizes = inputs[0].shape
        self.rows = rows if isinstance(rows, int) and rows > 0 else None
        self.is_channels_last = (
            len(self.sizes) == 3 and self.sizes[2] in (1, 3) and self.sizes[0] not in (1, 3)
        )
        if self.is_channels_last:  # as Keras exports
            self.sizes = [self.sizes[2], *self.sizes[:2]]
        self.classes = classes_of(stored)
        self._answers: Classifier | _Conversion
        if self.classes is None:
            self._answers = _Conversion(stored)
        else:
            self._answers = Classifier(stored, self._sample_outputs(inputs[0].shape[1:]))

    def _sample_outputs(self, sizes: list[Any]) -> list[list[Any]]:
        """Return the outputs for random inputs, as far as the model takes them."""
        shape = [size if isinstance(size, int) else 1 for size in sizes]
        generator = np.random.default_rng(0)
        outputs = []
        for magnitude in MAGNITUDES:
            x = generator.normal(0, magnitude, (self.rows or SAMPLES_PER_MAGNITUDE, *shape))
            with suppress(RuntimeError):
                outputs.append(self._outputs(torch.from_numpy(x).to(self.dtype)))
        return outputs

    def forward(self, x: Tensor) -> Any:
        if self.is_channels_last and x.shape[1] == self.sizes[0]:
            x = x.permute(0, 2, 3, 1)
        return in_batches(self._run, x.to("cpu", self.dtype), self.rows or 1, self.rows)

    def _outputs(self, x: Tensor) -> list[Any]:
        try:
            return list(self.session.run(None, {self.name: as_array(x)}))
        except Exception as error:
            raise RuntimeError(" ".join(str(error).split())) from None

    def _run(self, x: Tensor) -> Any:
        outputs = self._outputs(x)
        if isinstance(self._answers, Classifier):
            return self._answers.logits(outputs)
        return self._answers.joined(x, [torch.from_numpy(np.asarray(o)) for o in outputs])


class _Conversion:
    """A copy of the model in torch, for its gradients.

    It is no module, so that nothing trains or moves the copy apart from the file.
    """

    def __init__(self, stored: Any) -> None:
        self._model: Callable[[Tensor], Any] | None = None
        kinds = [node.op_type for node in stored.graph.node if node.op_type != "Identity"]
        # The logits under a head are read from the conversion, which must then always run.
        self._has_head = bool(kinds) and kinds[-1] in HEADS
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self._model = onnx2pytorch.ConvertModel(stored).eval().requires_grad_(False)
            except Exception:  # an operator that it lacks
                return

    def joined(self, x: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        """Return the outputs, with gradients for as long as the conversion repeats them."""
        if self._model is None or not (x.requires_grad or self._has_head):
            return outputs
        try:
            found = self._model(x.contiguous())
            pairs = list(zip([found] if isinstance(found, Tensor) else found, outputs, strict=True))
            if all(_repeats(*pair) for pair in pairs):
                return [with_gradient_of(a, b) if a.requires_grad else b for a, b in pairs]
        except Exception:  # or one that it runs wrongly
            pass
        self._model = None
        return outputs


def _repeats(converted: Tensor, real: Tensor) -> bool:
    if not real.is_floating_point():
        return True
    allowed = TOLERANCE * float(real.nan_to_num(0, 0, 0).abs().max())
    return converted.shape == real.shape and torch.allclose(
        converted.detach().to(real), real, 0, allowed, equal_nan=True
    )
