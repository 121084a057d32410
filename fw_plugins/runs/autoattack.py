"""The reference AutoAttack alone, on every sample, and kept chunk by chunk in a run folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.core import distributed
from fw_plugins.data.chunks import chunks, default_chunk_size
from fw_plugins.errors import InputError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.outputs import parts_of
from fw_plugins.models.wrapping import Wrapped
from fw_plugins.runs.fingerprints import Digest
from fw_plugins.runs.store import read_json, write_json

FOLDER = "autoattack"


def require_attackable(ensemble: Ensemble, module: nn.Module, x: Tensor) -> None:
    with ensemble.probing(module, x) as model:
        try:
            model.gradients(x[:1].to(model.device), lambda logits: logits[:, -1:])
        except NoGradientError:
            kind = "has no gradient"
        else:
            kind = "is randomised" if model.randomised else ""
    if kind:
        raise InputError(
            f"The model {kind}, so the standard AutoAttack would overrate it. "
            "Use fw-plugins evaluate, which is made for such models."
        )


def withstood(ensemble: Ensemble, module: nn.Module, data: Any, folder: Path) -> Tensor:
    """Which samples stay right. ``folder`` must hold a finished run of this model and data."""
    size = default_chunk_size(data[0][0])
    numbers = range(-(-len(data) // size))
    own = numbers[distributed.rank() :: distributed.count()]
    (folder / FOLDER).mkdir(exist_ok=True)
    stream, flags = chunks(data, size, own.__contains__), {}
    is_hidden = distributed.rank() > 0 or not ensemble.progress
    for chunk in tqdm(stream, "AutoAttack", len(own), False, disable=is_hidden or None):
        assert chunk.y is not None
        path, stored = folder / FOLDER / f"{chunk.number}.json", {}
        # A run may have grown by samples and by radii.
        owner = [Digest.of([chunk.x, chunk.y]), ensemble.radii[-1]]
        with suppress(InputError, FileNotFoundError):
            stored = read_json(path)
        if stored.get("owner") != owner:
            with ensemble.probing(module, chunk.x) as model:
                stored = {"owner": owner, "robust": _attack(ensemble, model, chunk.x, chunk.y)}
            write_json(path, stored)
        flags[chunk.number] = stored["robust"]
    flags = {number: part for found in distributed.gather(flags) for number, part in found.items()}
    return torch.tensor([flag for number in numbers for flag in flags[number]], device="cpu")


def _attack(ensemble: Ensemble, model: Model, x: Tensor, y: Tensor) -> list[bool]:
    """On the scores as the model returns them, which is all that AutoAttack sees elsewhere."""
    from pyautoattack import AutoAttack  # slow to import, and rarely needed

    scores = Wrapped(lambda inputs: parts_of(model.module(inputs))[model.traits.key])
    x, y, eps = x.to(model.device), y.to(model.device), ensemble.radii[-1]
    with seeded(ensemble.seed, model.device):
        attack = AutoAttack(
            scores, norm=ensemble.threat.norm, eps=eps, seed=ensemble.seed, device=model.device
        )
        _, answers = attack.run_standard_evaluation(x, y, batch_size=model.batch_size)
    flags: list[bool] = (answers == y).tolist()
    return flags
