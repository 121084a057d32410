"""The examples as PNG files, each within eps and verified by the model after rounding."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from fw_plugins.attacks.asfw import ASFW
from fw_plugins.core.rows import indices, select
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Chunk
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.words import is_image
from fw_plugins.evaluation.run import probed
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.problem.side_inputs import SideInputs
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.reports.formats import ReportTable, as_csv
from fw_plugins.runs.examples import ResultOrFolder, opened, with_data
from fw_plugins.runs.format import atomic, write_text
from fw_plugins.runs.identity import weights_fingerprint
from fw_plugins.tasks.classification import Classification

EXAMPLES, INDEX, WHITE = "examples", "examples.csv", 255
PLAIN_ONLY = (
    "PNG files are verified only for a plain ball. For this threat, evaluate with levels=256, and "
    "take the examples from load_evaluation(folder).adversarial."
)
COLUMNS = ["file", "index", "name", "class", "adversarial_class", "eps", "distance"]


@dataclass(frozen=True)
class Export:
    """The PNG files that ``export_images`` wrote.

    Attributes:
        folder: The folder that holds them.
        files: Each file, by its sample's position in the data.
        lost: The broken samples for which no 8-bit example was found.
    """

    folder: Path
    files: dict[int, Path]
    lost: list[int]

    def __repr__(self) -> str:
        lost = f" For {len(self.lost):,} more, no 8-bit example was found." if self.lost else ""
        return f"{len(self.files):,} examples are in {self.folder}, verified after rounding.{lost}"


def require_images(shape: Sequence[int], bounds: Any) -> None:
    """Raise an ``InputError`` unless inputs of this shape and range fit in a PNG file."""
    if not is_image(shape):
        raise InputError(
            f"A PNG file holds 1 or 3 channels of rows and columns, but the inputs have shape "
            f"{tuple(shape)}. Take the examples from load_evaluation(folder).adversarial."
        )
    if bounds is None or any(torch.tensor(end).abs().isinf().any() for end in bounds):
        raise InputError("A PNG file needs a black and a white. Evaluate with finite bounds.")


def export_images(
    run: ResultOrFolder,
    model: UserModel,
    data: Any,
    out: str | Path | None = None,
    *,
    batch_size: int | None = None,
) -> Export:
    """Write an 8-bit PNG file for each broken sample, verified by the model after rounding.

    Args:
        run: A result with its examples, or a run folder.
        model: The run's model.
        data: The run's data.
        out: A new folder. None writes the run folder's own ``examples`` afresh.
        batch_size: The samples in one call of the model. None chooses it by the device.

    Returns:
        The files, and the samples for which rounding left no example.

    Raises:
        InputError: If the inputs are no images, the threat is no plain ball, or the model or the
            data is not that of the run.
    """
    result, module = opened(run), as_module(model)
    identity, threat = result.record.identity, result.record.threat
    if not threat.is_plain_ball:
        raise InputError(PLAIN_ONLY)
    require_images(result.source.shape, threat.bounds)
    if identity.get("model weights") not in (None, weights_fingerprint(module)):
        raise InputError("The model is not that of the run. To score it on them, use transfer.")
    folder = _folder(run, out)
    files, rows = {}, []
    for part, chunk in with_data(run, as_dataset(data, model)):
        folder.mkdir(parents=True, exist_ok=True)
        with probed(EvaluationSettings(batch_size=batch_size), module, chunk) as engine:
            for row, levels, prediction, *figures in _rounded(engine.model, part, chunk):
                index = chunk.first + row
                classes = [result.class_name(c) for c in (int(part.labels[row]), prediction)]
                words = "_as_".join(re.sub(r"\W+", "-", name)[:24] for name in classes)
                files[index] = folder / f"{index:06}_{words}.png"
                with atomic(files[index]) as file:
                    to_pil_image(levels).save(file, format="png")
                rows.append([files[index].name, index, part.source.names[row], *classes, *figures])
    write_text(folder / INDEX, as_csv(ReportTable(COLUMNS, sorted(rows))) + "\n")
    for stale in set(folder.glob("[0-9]" * 6 + "*_as_*.png")) - set(files.values()):
        stale.unlink()
    broken = indices(result.broken).tolist()
    return Export(folder, files, [index for index in broken if index not in files])


def _folder(run: ResultOrFolder, out: str | Path | None) -> Path:
    if out is None:
        if isinstance(run, Evaluation):
            raise InputError("A result in memory has no folder for the images. Pass one as out.")
        return Path(run, EXAMPLES)
    if Path(out).exists() and any(Path(out).iterdir()):
        raise InputError(f"{out} already holds other files. Choose a new or empty folder.")
    return Path(out)


def _rounded(
    model: Model, part: Evaluation, chunk: Chunk
) -> Iterator[tuple[int, Tensor, int, float, float]]:
    """Yield each sample's row, 8-bit image, prediction, eps and distance, at its least radius."""
    record, side = part.record.threat, SideInputs.of(chunk.side_inputs, len(chunk.x))
    settings = {name: getattr(record, name) for name in ("norm", "bounds", "normalization")}
    unbroken_radii, left = part.unbroken_radii.cpu(), part.correct.cpu().clone()
    for index, eps in enumerate(part.radii):
        wanted = indices(left & (unbroken_radii <= index))
        for rows in wanted.split(model.batch_size) if len(wanted) else ():
            threat, labels = Threat(eps=eps, **settings), select(part.labels, rows)
            x = select(chunk.x, rows)
            # Unlike with a threat's ``levels``, the clean inputs may lie between the levels.
            feasible = threat.around(x, model.device).on_levels(WHITE + 1)
            goal = Classification().goal_for(model, x, labels)
            problem = Problem(feasible, replace(goal, side_inputs=select(side, rows)))
            best = _verified(model, problem, select(part.adversarial, rows))
            low, high = problem.feasible.space.bounds
            levels = ((best.examples.flatten(1).cpu() - low) / (high - low) * WHITE).round()
            images = levels.byte().view_as(best.examples).cpu()
            for n in indices(best.broken).tolist():
                left[rows[n]] = False
                yield int(rows[n]), images[n], int(best.prediction[n]), eps, float(best.distance[n])


def _verified(model: Model, problem: Problem, examples: Tensor) -> Verifier:
    """Verify the rounded examples. Where rounding undoes one, ASFW looks for another."""
    best, near = Verifier.empty(problem), problem.feasible.batch()
    best.verify(model, problem, problem.samples, near.region.pull_inside(near.point(examples)))
    if len(rows := indices(~best.broken)):
        with suppress(NoGradientError):
            part = select(problem, rows)
            found = ASFW().solve(model, part).adversarial
            best.verify_inputs(model, problem, rows, found)
    return best
