"""The calls that answer how robust a model is: in memory, or in a run folder with reports."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fw_plugins.core import distributed
from fw_plugins.core.devices import Precision
from fw_plugins.core.regions import Norm
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds, Scale
from fw_plugins.evaluation.classification import GivenClassNames
from fw_plugins.evaluation.external import Member
from fw_plugins.evaluation.plan import Effort
from fw_plugins.evaluation.reported import Eps, ReportedEnsemble
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.threat import Numbers
from fw_plugins.runs.examples import require_examples
from fw_plugins.runs.folder import RunFolder, environment
from fw_plugins.runs.resume import completed
from fw_plugins.tasks import Task, task_of

if TYPE_CHECKING:
    from fw_plugins.tables.constraints import Constraints


class ReportedEvaluation(Evaluation):
    """An ``Evaluation`` that knows its settings and its data, and so can be saved and shown."""

    def save(self, folder: str | Path, *, about: Mapping[str, str] | None = None) -> None:
        """Write the result, its examples and its reports to a new folder.

        Args:
            folder: A new or empty folder.
            about: Words for the report, such as the name of the ``"model"`` and the ``"data"``.

        Raises:
            InputError: If the folder holds other files, or the result has no examples.
        """
        save_evaluation(self, folder, about=about)

    def changed_rows(self) -> Any:
        """Return the changed rows that fooled the model, in the table's own names and types.

        Returns:
            A pandas table with the model's columns, and a row for each broken sample. Its index
            is the row's position in your table, counting from 0.

        Raises:
            InputError: If the data was no table, or the result has no examples.
        """
        from fw_plugins.reports.columns import changed_rows  # slow to import

        require_examples(self)
        return changed_rows(self)

    def _repr_html_(self) -> str:
        from fw_plugins.reports.pages import notebook_html  # slow to import

        return notebook_html(self)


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
    precision: Precision = "model",
    progress: bool = True,
) -> ReportedEvaluation:
    """Measure a model's clean and robust accuracy, with an ensemble of attacks.

    A sample counts as broken only once the unchanged model has confirmed an example for it. So the
    true robust accuracy can be lower than the figure, but not higher.

    Args:
        model: A torch module, a fitted scikit-learn classifier, or a function from a batch of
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
            or no bounds for a table.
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
        chunk_size: The samples in one separately seeded and audited unit of work. None means 512,
            or 128 for inputs larger than 3 x 64 x 64.
        precision: "bf16" or "fp16" speeds up the first stages. Close calls and all verdicts use
            the model's own precision.
        progress: Whether to show a progress bar.

    Returns:
        The figures and each sample's verdict and example. Print it for a summary, and read its
        ``findings`` before you quote its ``robust_accuracy``.

    Raises:
        InputError: If the model, the data or a setting is unfit. The message names the remedy.
    """
    dataset = as_dataset(data, model, normalization=normalization, task=task_of(task))
    ensemble = ReportedEnsemble.checked(
        model,
        dataset,
        eps,
        norm=norm,
        effort=effort,
        seed=seed,
        task=task,
        bounds=bounds,
        normalization=normalization,
        levels=levels,
        scale=scale,
        constraints=constraints,
        targets=targets,
        top_k=top_k,
        reject=reject,
        members=members,
        surrogate=surrogate,
        baselines=baselines,
        autoattack=autoattack,
        class_names=class_names,
        batch_size=batch_size,
        chunk_size=chunk_size,
        precision=precision,
        progress=progress,
    )
    result = ensemble(model, dataset)
    result.require_counted()
    device = device_of(as_module(model), result.adversarial.device)
    setup = ensemble.setup(dataset, len(result), _about(model))
    setup = replace(setup, **environment(device))
    names = tuple(map(dataset.name, range(len(result))))
    return _reported(replace(result, source=replace(result.source, names=names, setup=setup)))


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
) -> ReportedEvaluation:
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
    task = task_of(settings.get("task"))
    dataset = as_dataset(data, model, normalization=settings.get("normalization"), task=task)
    asked = ReportedEnsemble.checked(model, dataset, eps, progress=progress, **settings)
    folder, about = RunFolder(out), {**_about(model), **(about or {})}
    with completed(folder, asked, as_module(model, asked.threat.columns), dataset, about, workers):
        if distributed.rank() == 0:
            _write_report(out)
        result = folder.load_evaluation(examples=False)
        distributed.gather(None)
    return _reported(result.at_radii(asked.radii))


def load_evaluation(folder: str | Path, *, examples: bool = True) -> ReportedEvaluation:
    """Return the finished evaluation in a run folder of this or any earlier release.

    Args:
        folder: The run folder.
        examples: Whether to read the examples. Without them, ``adversarial`` has no columns.

    Returns:
        The result at all of the folder's radii.

    Raises:
        InputError: If the folder holds no finished evaluation, or a file in it is damaged.
    """
    return _reported(RunFolder(folder).load_evaluation(examples=examples))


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
    require_examples(result)
    setup = replace(result.source.setup, about={**result.source.setup.about, **(about or {})})
    RunFolder(folder).save_evaluation(replace(result, source=replace(result.source, setup=setup)))
    _write_report(folder)


def _write_report(folder: str | Path) -> None:
    from fw_plugins.reports.building import write_report  # slow to import

    write_report(folder)


def _reported(result: Evaluation) -> ReportedEvaluation:
    return ReportedEvaluation(**vars(result))


def _about(model: object) -> dict[str, str]:
    """Return what a loaded model says of itself, such as its normalisation."""
    return about if isinstance(about := getattr(model, "about", None), dict) else {}
