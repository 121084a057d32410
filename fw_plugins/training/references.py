"""Training without labels: the starting weights' embeddings of the clean inputs are the targets.

This is FARE, from Schlarmann et al., "Robust CLIP" (2024).
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from fw_plugins.core.devices import HOST, upload
from fw_plugins.data.convert import as_dataset
from fw_plugins.models.isolation import eval_mode
from fw_plugins.models.wrapping import Wrapped
from fw_plugins.tasks.base import Task
from fw_plugins.training.attack import TrainingAttack
from fw_plugins.training.update import Weights


class References:
    """The embeddings that a model gave before it was trained.

    Attributes:
        weights: A copy of all that training can change, taken at the first call.
    """

    def __init__(self, weights: Weights | None = None) -> None:
        self.weights = weights

    def __call__(self, attack: TrainingAttack, x: Tensor) -> Tensor:
        """Return the embeddings of ``x``, on the device of the attack's model."""
        module = attack.module
        with eval_mode(module, restores_tensors=False), torch.no_grad():
            if self.weights is None:
                trained = (pair for pair in module.named_parameters() if pair[1].requires_grad)
                changing = chain(trained, module.named_buffers())
                self.weights = {name: tensor.detach().clone() for name, tensor in changing}
            self.weights = {name: upload(w, attack.device) for name, w in self.weights.items()}
            frozen = attack.reader_of(Wrapped(partial(functional_call, module, self.weights)))
            return frozen.scores(x).real


class Unlabelled:
    """A loader whose batches may be bare inputs, and get a blank label for each sample."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        """Show the loader's own data set, sampler and settings."""
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            match batch:
                case (Tensor() as x) | [Tensor() as x, *_]:
                    yield x, blank_labels(x)
                case _:
                    yield batch


def blank_labels(x: Tensor) -> Tensor:
    """Return labels that stand in until the references are known."""
    return torch.zeros(len(x), device=x.device)


def with_references(data: Any, task: Task, embed: Callable[[Tensor], Tensor]) -> Any:
    """Return the data with ``embed``'s embeddings as its labels, unless it has embeddings."""
    samples = as_dataset((data, None) if isinstance(data, Tensor) else data, task=task)
    chunks = list(samples.chunks())
    if all(chunk.y is not None and chunk.y[0].numel() > 1 for chunk in chunks):
        return data
    x = torch.cat([chunk.x for chunk in chunks])
    return x, embed(x).to(HOST)
