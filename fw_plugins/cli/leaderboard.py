"""The command ``fw-plugins leaderboard``, which writes an entry for RobustBench."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.cli.loading import about, data_of, model_of, require, say
from fw_plugins.cli.settings import Leaderboard
from fw_plugins.core import distributed
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.model import NoGradientError
from fw_plugins.models.probe import probe
from fw_plugins.pipeline import run_evaluation
from fw_plugins.reports.building import HTML
from fw_plugins.runs.format import write_text
from fw_plugins.sources.leaderboard import OPEN_FIELDS, RADII, Board
from fw_plugins.sources.samples import IndexedDataset

CIFAR_SHAPE = (3, 32, 32)
CHECKED_IMAGES = 8


def run(settings: Leaderboard) -> None:
    """Evaluate the model, run the reference AutoAttack beside it, and write the entry."""
    out = Path(require("out", settings.out, "runs/Doe2026Robust"))
    if settings.bounds is not None:
        raise InputError("A leaderboard's images lie between 0 and 1. Leave out --bounds.")
    device = chosen_device(settings.device)
    with distributed.joined(device):
        with seeded(0, device):
            model = model_of(settings).to(device)
        board = _board_of(settings, model)
        path = out / "model_info" / board.data / board.norm / f"{out.resolve().name}.json"
        _stored_entry(path)  # a damaged one is named before the long work
        data = data_of(settings, model)
        _require_standard_images(board, data)
        _require_accepted(model, next(data.chunks(CHECKED_IMAGES)).x, settings.batch_size, device)
        options: dict[str, Any] = {
            "eps": board.eps,
            "norm": board.norm,
            "seed": settings.seed,
            "batch_size": settings.batch_size,
            "autoattack": len(data),
        }
        facts = about(settings, model, data)
        result = run_evaluation(model, data, out, about=facts, workers=settings.workers, **options)
        say(result)
        assert result.autoattack is not None
        entry = board.entry(
            len(result),
            clean=int(result.correct.sum()),
            autoattack=int(result.autoattack.robust.sum()),
            all_attacks=int(result.robust.sum()),
        )
        if distributed.rank() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(_stored_entry(path) | entry, indent=2) + "\n")
        say(f"\nClean {entry['clean_acc']}%, AutoAttack {entry['autoattack_acc']}%.")
        for note in filter(None, (entry["footnote"], model.about.get("published"))):
            say(note)
        say(f"Entry: {path}\nReport: {out / HTML}")


def _board_of(settings: Leaderboard, model: LoadedModel) -> Board:
    data = require("data", settings.data or model.data, "cifar10")
    board = Board(data, settings.norm or model.norm)
    if not board.exists:
        raise InputError(
            f"RobustBench has no leaderboard for {board.data} in {board.norm}. Set --data and "
            f"--norm to one of: {', '.join(map(' '.join, RADII))}."
        )
    return board


def _require_standard_images(board: Board, data: IndexedDataset) -> None:
    if board.data != "imagenet" and data.sample_shape() != CIFAR_SHAPE:
        raise InputError(
            f"The leaderboard attacks {board.data} in colour at 32x32. Leave out --size, and let "
            "the model resize the images itself."
        )


def _require_accepted(
    module: nn.Module, x: Tensor, batch_size: int | None, device: torch.device
) -> None:
    """Hold the model to RobustBench's rules: no randomness, and gradients that are not zero."""
    with eval_mode(module), seeded(0, device):
        model = probe(module, x, batch_size or len(x))
        try:
            gradients = [
                model.gradients(batch.to(device), _top_margin)[1][0]
                for batch in x.split(model.batch_size)
            ]
        except NoGradientError:
            gradients = [torch.zeros_like(x)]
    is_flat = ~torch.cat(gradients).flatten(1).nan_to_num(0).any(1)
    if model.randomised or 2 * is_flat.sum() > len(x):
        fault = "is randomised" if model.randomised else "has no gradient, or one of zero"
        raise InputError(
            f"The model {fault}, so RobustBench does not accept it, and the standard AutoAttack "
            "would overrate it. Use fw-plugins evaluate, which is made for such models."
        )


def _top_margin(logits: Tensor) -> Tensor:
    return logits.topk(2).values.diff()


def _stored_entry(path: Path) -> dict[str, Any]:
    """Return the entry at ``path`` with what its authors have filled in, or else a new one."""
    try:
        stored = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        return {**OPEN_FIELDS, **stored}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is no JSON object ({error}). Mend or delete it.") from None
