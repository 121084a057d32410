"""An evaluation's result as a table with a row for each sample, as ``samples.csv`` holds it."""

from typing import Any

from fw_plugins.evaluation.verdicts import Verdicts

Columns = dict[str, list[Any]]


def sample_table(result: Verdicts) -> Columns:
    """Return the table's columns by name, as plain values."""
    rows = range(len(result))
    names: Columns = {"index": list(rows), "name": list(result.source.names or map(str, rows))}
    columns = _class_columns(result) if result.task.has_classes else _task_columns(result)
    return names | columns | {"proved": result.proved.tolist()}


def _class_columns(result: Verdicts) -> Columns:
    labels, attacked = result.labels.tolist(), result.adversarial_prediction.tolist()
    return {
        "label": labels,
        "class": list(map(result.class_name, labels)),
        "prediction": result.prediction.tolist(),
        **_verdict_columns(result),
        "adversarial_prediction": attacked,
        "margin": result.margin.tolist(),
        "distance": result.distance.tolist(),
        "adversarial_class": list(map(result.class_name, attacked)),
    }


def _task_columns(result: Verdicts) -> Columns:
    """Return the columns of a task whose answers are no classes, and so are given as text."""
    task, clean, attacked = result.task, result.prediction, result.adversarial_prediction
    answers = {"label": result.labels, "prediction": clean, "adversarial_prediction": attacked}
    columns: Columns = {
        name: [task.answer_text(row, result.class_name) for row in rows.cpu()]
        for name, rows in answers.items()
    }
    if task.is_graded:
        for name, rows in {"clean_accuracy": clean, "robust_accuracy": attacked}.items():
            right, parts = task.grades(result.labels, rows)
            columns[name] = (right / parts).tolist()
    return {
        **columns,
        **_verdict_columns(result),
        "margin": result.margin.tolist(),
        "distance": result.distance.tolist(),
    }


def _verdict_columns(result: Verdicts) -> Columns:
    radii = dict(enumerate(result.radii))
    return {
        "status": result.status,
        "broken_by": list(result.broken_by),
        "broken_at": list(map(radii.get, result.unbroken_radii.tolist())),
    }
