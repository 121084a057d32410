"""``fw-plugins leaderboard``."""

import json
from pathlib import Path
from typing import Any

import torch

from fw_plugins.cli.loading import about, data_of, model_of, require, say
from fw_plugins.core import distributed
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.loading.leaderboard import OPEN_FIELDS, RADII, Board
from fw_plugins.models.isolation import seeded
from fw_plugins.pipeline import run_evaluation
from fw_plugins.reports.building import HTML
from fw_plugins.runs.autoattack import require_attackable, withstood
from fw_plugins.runs.store import write_text
from fw_plugins.settings.commands import Leaderboard

CIFAR_SHAPE = (3, 32, 32)


def run(settings: Leaderboard) -> None:
    out = Path(require("out", settings.out, "runs/Doe2026Robust"))
    if settings.bounds is not None:
        raise InputError("A leaderboard's images lie between 0 and 1. Leave out --bounds.")
    device = chosen_device(settings.device)
    with distributed.joined(device):
        with seeded(0, device):
            model = model_of(settings).to(device)
        name, norm = require("data", settings.data or model.data, "cifar10"), settings.norm
        if (board := (name, norm or model.norm)) not in RADII:
            raise InputError(
                f"RobustBench has no leaderboard for {' in '.join(board)}. Set --data and --norm "
                f"to one of: {', '.join(map(' '.join, RADII))}."
            )
        path = out / "model_info" / board[0] / board[1] / f"{out.resolve().name}.json"
        _stored(path)
        data = data_of(settings, model)
        if name != "imagenet" and data[0][0].shape != CIFAR_SHAPE:
            raise InputError(
                f"The leaderboard attacks {name} in colour at 32x32. Leave out --size, and let "
                "the model resize the images itself."
            )
        options: dict[str, Any] = {
            "eps": Board(*board).eps,
            "norm": board[1],
            "seed": settings.seed,
        }
        options["batch_size"] = settings.batch_size
        ensemble = Ensemble.of(**options, progress=True)
        first = torch.stack([x for x, _ in data.part(slice(4))])  # type: ignore[attr-defined]
        require_attackable(ensemble, model, first)
        facts = about(settings, model, data)
        result = run_evaluation(model, data, out, about=facts, workers=settings.workers, **options)
        say(result)
        alone = withstood(ensemble, model, data, out) & result.correct.cpu()
        entry = Board(*board).entry(
            len(result),
            clean=int(result.correct.sum()),
            autoattack=int(alone.sum()),
            all_attacks=int((alone & result.robust.cpu()).sum()),
        )
        if distributed.rank() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(_stored(path) | entry, indent=2) + "\n")
        say(f"\nClean {entry['clean_acc']}%, AutoAttack {entry['autoattack_acc']}%.")
        for note in filter(None, (entry["footnote"], model.about.get("published"))):
            say(note)
        say(f"Entry: {path}\nReport: {out / HTML}")


def _stored(path: Path) -> dict[str, Any]:
    """What the authors have filled in stays."""
    try:
        stored = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        return {**OPEN_FIELDS, **stored}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is no JSON object ({error}). Mend or delete it.") from None
