"""The calls that answer how robust a model is: in memory, or in a run folder with reports."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import SearchPrecision
from fw_plugins.core.regions import Norm
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds, Dataset, Scale
from fw_plugins.errors import InputError
from fw_plugins.evaluation.distances.smallest_perturbation import auto_radii
from fw_plugins.evaluation.ensemble.outside import Member
from fw_plugins.evaluation.ensemble.plan import Effort
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings, GivenClassNames
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.draws import MOST_DRAWS
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import arguments_of
from fw_plugins.tasks import Task, task_of

if TYPE_CHECKING:
    from fw_plugins.tables import Constraints

Eps = Numbers | Mapping[Norm, float] | Literal["auto"]


def evaluate(
    model: UserModel,
    data: Any,
    eps: Eps = 8 / 255,
    norm: Norm = "Linf",
    effort: Effort = "standard",
    seed: int = 0,
    *,
    task: Task | None = None,
    bounds: Bounds = "data",
    normalization: tuple[Numbers, Numbers] | None = None,
    levels: int | None = None,
    scale: Scale = None,
    constraints: "Constraints | Mapping[str, Any] | None" = None,
    targets: Any = None,
    top_k: int = 1,
    reject: int | None = None,
    members: Sequence[Member] = (),
    surrogate: UserModel | None = None,
    baselines: bool = False,
    autoattack: int = 0,
    class_names: GivenClassNames | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    side_inputs: Mapping[str, Any] | None = None,
    draws: int = MOST_DRAWS,
    max_passes: int | None = None,
    precision: SearchPrecision = "auto",
    compile: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Measure a model's clean and robust accuracy, with an ensemble of attacks.

    A sample counts as broken only once the unchanged model has confirmed an example for it. So the
    true robust accuracy can be lower than the figure, but not higher.

    Args:
        model: A torch module, an estimator of scikit-learn or ART, or a function from a batch of
            inputs to a score for each class. It runs on the device where it lies.
        data: The labelled samples: a pair ``(x, y)`` of tensors or arrays, a DataFrame with its
            labels, a Dataset, a DataLoader, or what ``load_data`` returns.
        eps: How far the attacker may move an input, in the input's own units. It is one radius,
            a list of radii for a curve, "auto" for radii that span the curve, or a radius for
            each of several norms, such as ``{"Linf": 8/255, "L2": 0.5}``, all of which a sample
            must withstand.
        norm: How a change is measured: "Linf" limits each value's change, "L2" the change's
            Euclidean length, and "L1" the sum of all changes. "L0" counts the pixels or columns
            that change, and "patch" is the side of a square that may be replaced, anywhere.
        effort: "quick" is for validation during training. "standard" gives a random audit the full
            effort, and "thorough" every unbroken sample. "reference" runs the real AutoAttack on
            the samples that "standard" leaves.
        seed: Seeds every random choice. With ``chunk_size``, it fixes the result.
        task: What the output means and when it is right, from ``fw_plugins.tasks``: several
            labels, values, an embedding, a mask, or your own margins. None is a classifier.
        bounds: The ``(low, high)`` that inputs must stay within, or None. "data" means 0 and 1,
            no bounds for a table, or the ``clip_values`` of ART's estimator.
        normalization: The ``(mean, std)`` that was already applied to the inputs. ``eps`` and
            ``bounds`` are in the units before it.
        levels: Keeps examples to so many evenly spaced values: 256 for 8-bit images.
        scale: A feature may move by eps times its scale, and 0 freezes it. Give one number for each
            channel, or any shape that broadcasts to a sample. For a table, it may also be a dict
            by column name, "range" for each column's range, or "range:FILE" for that in a file.
        constraints: For the rows of a table, the columns that are frozen or move one way, the
            categories that may change, and rules between columns. See ``Constraints``.
        targets: The class that the attacker must reach: one for all samples, or one for each.
            Samples whose label is their target are left out of every figure.
        top_k: A sample is right while its label is among so many of the highest scores.
        reject: A class that means "rejected". Pushing a sample into it is no success.
        members: More attacks for the samples that are left: ours, those of torchattacks, or any
            ``attack(x, y)`` that returns examples.
        surrogate: A differentiable model that imitates ``model``. Its gradients guide the search,
            and ``model`` still judges every point.
        baselines: Whether to run FGSM and PGD-20 too, for ``result.baselines``.
        autoattack: The number of samples on which to run the real AutoAttack beside the ensemble,
            for ``result.autoattack``. Its examples count in the figure.
        class_names: A name for each of the model's classes, or a dict from label to name. None
            takes those of the data.
        batch_size: The samples in one call of the model. None chooses it by the device and the
            input's size. It halves when the device runs out of memory.
        chunk_size: The samples in one separately seeded and audited unit of work. None means
            2,048 for inputs up to 3 x 32 x 32, 512 up to 3 x 64 x 64, and else 128.
        side_inputs: The model's further arguments by name, such as an attention mask. Each is a
            tensor or a list with a row for each sample, which follows its sample and never changes.
        draws: The most fresh draws on which a randomised model's verdict is taken. A clear one
            takes 63. The chance that the test stops early on the wrong side is at most 1%.
        max_passes: The most passes through the model for a sample, on average. The likeliest work
            comes first. A result that this cuts short says so, and claims no bound.
        precision: That of the searches. "auto" is fp16 on a GPU, if the model's scores and
            gradients agree in it, and otherwise "model", the model's own. "fp16" and "bf16" skip
            that check. Verdicts and the closest calls never use them.
        compile: Whether to run the searches on the model under ``torch.compile``. That takes some
            seconds for each size of batch. Verdicts come from the plain model.
        progress: Whether to show a progress bar.

    Returns:
        The figures and each sample's verdict and example. Print it for a summary, and read its
        ``findings`` before you quote its ``robust_accuracy``.

    Raises:
        InputError: If the model, the data or a setting is unfit. The message names the remedy.
    """
    settings, dataset = _checked(**arguments_of(locals()))
    result = run_in_memory(settings, model, dataset)
    result.require_counted()
    device = device_of(as_module(model), result.adversarial.device)
    return replace(result, record=settings.record(dataset, len(result), _about(model), device))


def run_evaluation(
    model: UserModel,
    data: Any,
    out: str | Path,
    eps: Eps = 8 / 255,
    *,
    about: Mapping[str, str] | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Run ``evaluate`` in a folder, which keeps the work and gets the reports.

    The same call again resumes. With more samples, other radii or a higher effort, it adds to the
    work in the folder.

    Args:
        model: The model, as for ``evaluate``.
        data: The labelled samples, as for ``evaluate``. They are read more than once.
        out: The run folder.
        eps: The radius or radii, as for ``evaluate``.
        about: Words for the report, such as the name of the ``"model"`` and the ``"data"``.
        workers: The processes that load images. None means 4 for a GPU, and else none.
        progress: Whether to show progress bars.
        **settings: Any other setting of ``evaluate``.

    Returns:
        The result at the radii of this call. Its examples stay on disk, for ``load_evaluation``.

    Raises:
        InputError: As for ``evaluate``, or if the folder holds a different run or is in use.
    """
    from fw_plugins.reports import write_report
    from fw_plugins.runs import RunFolder, completed

    signature(evaluate).bind(model, data, eps, **settings)  # which refuses any other keyword
    asked, dataset = _checked(model, data, eps, progress=progress, **settings)
    folder, about = RunFolder(out), {**_about(model), **(about or {})}
    with completed(folder, asked, as_module(model, asked.threat.columns), dataset, about, workers):
        if distributed.rank() == 0:
            write_report(out)
        result = folder.load_evaluation(examples=False)
        distributed.gather(None)
    return result.at_radii(asked.radii)


def load_evaluation(folder: str | Path, *, examples: bool = True) -> Evaluation:
    """Return the finished evaluation in a run folder of this or any earlier release.

    Args:
        folder: The run folder.
        examples: Whether to read the examples. Without them, ``adversarial`` has no columns.

    Returns:
        The result at all of the folder's radii.

    Raises:
        InputError: If the folder holds no finished evaluation, or a file in it is damaged.
    """
    from fw_plugins.runs import RunFolder

    return RunFolder(folder).load_evaluation(examples=examples)


def save_evaluation(
    result: Evaluation, folder: str | Path, *, about: Mapping[str, str] | None = None
) -> None:
    """Write a result, its examples and its reports to a new folder.

    The folder opens and compares like any run. It cannot be resumed.

    Args:
        result: What ``evaluate`` or ``load_evaluation`` returned.
        folder: A new or empty folder.
        about: Words for the report, such as the name of the ``"model"`` and the ``"data"``.

    Raises:
        InputError: If the folder holds other files, or the result has no examples.
    """
    result.save(folder, about=about)


def _checked(
    model: UserModel, data: Any, eps: Eps, **given: Any
) -> tuple[EvaluationSettings, Dataset]:
    """Return the arguments of ``evaluate`` as settings, and the data in the model's terms.

    Raises:
        InputError: If a setting is wrong, or could mean two things.
    """
    task, normalization = task_of(given.get("task")), given.get("normalization")
    dataset = as_dataset(
        data,
        model,
        normalization=normalization,
        task=task,
        side_inputs=given.pop("side_inputs", None),
    )
    dataset.require_labels()
    given["bounds"] = dataset.bounds(given.get("bounds", "data"), model)
    given["scale"] = dataset.scale(given.get("scale"))
    given["constraints"] = dataset.constraints(given.get("constraints"))
    if isinstance(eps, str) and eps == "auto":
        if not EvaluationSettings.over(0.0, **given | {"task": None}).threat_record().is_plain_ball:
            raise InputError('eps="auto" knows only a plain ball. List the radii for this threat.')
        eps = auto_radii(model, dataset, EvaluationSettings.over(0.0, **given))
    if not isinstance(eps, Mapping):
        _require_radii(dataset, eps)
    settings = EvaluationSettings.over(eps, is_reported=True, **given)
    _require_whole_levels(settings)
    if dataset.features is not None:
        from fw_plugins.tables import require_measured_ranges

        require_measured_ranges(settings.threat)
    if not settings.other_norms:
        settings.threat.require_room()
    return settings, dataset


def _require_whole_levels(settings: EvaluationSettings) -> None:
    """Refuse a box that ends between two levels, whose figure would be that of a smaller eps."""
    threat = settings.threat
    if threat.levels is None or not threat.kind.is_box:
        return
    low, high = threat.limits()
    width, intervals = float((high - low).max()), threat.levels - 1
    scales = as_tensor("scale", 1.0 if threat.scale is None else threat.scale).unique().tolist()
    for eps in (radius * scale for radius in settings.radii for scale in scales):
        levels = eps / width * intervals
        if abs(levels - round(levels)) > 1e-4:
            whole = (f"{(int(levels) + more) * width:g}/{intervals}" for more in (0, 1))
            raise InputError(
                f"eps={eps:g} is {levels:.2f} levels, but an example can only move by whole "
                f"levels. Write eps as {' or '.join(whole)}, or leave levels out."
            )


def _require_radii(data: Dataset, eps: Numbers) -> None:
    """Refuse a list of radii that could as well mean one for each channel, feature or sample."""
    radii = as_tensor("eps", eps)
    if radii.ndim != 1 or len(radii) < 2 or (shape := data.sample_shape()) is None:
        return
    is_array = isinstance(eps, Tensor | np.ndarray)
    is_curve = not is_array and bool((radii.diff() > 0).all() or (radii.diff() < 0).all())
    sizes = {shape[0], shape.numel(), *((data.count, shape[-1]) if is_array else ())}
    if len(radii) in sizes and not is_curve:
        raise InputError(
            f"eps has {len(radii)} values and the inputs have shape {(data.count, *shape)}, so it "
            "could mean one for each channel, feature or sample. For that, pass one eps and "
            "scale=. For a curve, pass the radii as a Python list in rising order."
        )


def _about(model: object) -> dict[str, str]:
    """Return what a loaded model says of itself, such as its normalisation."""
    return about if isinstance(about := getattr(model, "about", None), dict) else {}
