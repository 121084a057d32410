"""Which of a model's outputs each class of the data is."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from scipy.stats import binom
from torch import nn
from torchvision.models import ResNet18_Weights

from fw_plugins.data.labels import Classes, imagenet_ids, model_names
from fw_plugins.data.samples import Samples
from fw_plugins.errors import InputError
from fw_plugins.evaluation.evaluate import evaluate
from fw_plugins.runs.inspection import count_classes

ClassOrder = Literal["numeric", "alphabetical"]

PROBED_SAMPLES = 128
LUCK = 0.01


def by_wordnet_id(
    root: Path, folders: Sequence[str], model: nn.Module | None, classes: int | None
) -> tuple[list[int], dict[int, str]] | None:
    """The folders' classes and all class names, if the model's classes have WordNet ids."""
    own = getattr(model, "wordnet_ids", None)
    ids = {name: index for index, name in enumerate(own or imagenet_ids())}
    if classes != len(ids) or not any(re.fullmatch(r"n\d{8}", folder) for folder in folders):
        return None
    for folder in folders:
        if folder not in ids:
            raise InputError(f"{root / folder} is none of the model's classes. Move it away.")
    names = own or ResNet18_Weights.DEFAULT.meta["categories"]
    return [ids[folder] for folder in folders], dict(enumerate(names))


def in_classes_of(
    model: nn.Module | None,
    classes: int | None,
    data: Samples,
    root: Path,
    names: list[str],
    order: ClassOrder | None,
    *,
    is_trained: bool,
) -> Samples:
    """``data``, whose labels count ``names``, with the model's ``classes`` as its labels."""
    own, about = None if order else model_names(model), data.about
    by_id = None if own and names[0] in own else by_wordnet_id(root, names, model, classes)
    if by_id:
        indices, shown = by_id[0], dict(enumerate(own)) if own else by_id[1]
    elif own:
        places = np.arange(len(names))
        indices = Classes(own).of_labels(dict(enumerate(names)), places).tolist()
        shown, about = dict(enumerate(map(str, own))), about | {"class order": "by name"}
    else:
        known = orders(root, names, classes)
        if order is None and model is not None:
            order = order_of(model, data, known, is_trained=is_trained)
        order = order or next(iter(known))
        indices, shown = known[order], dict(zip(known[order], names, strict=True))
        about = about | {"class order": order}
    labels = [indices[place] for place in data.labels]
    return replace(data, labels=labels, class_names=shown, about=about)


def with_labels(
    data: Samples,
    labels: list[str],
    where: str,
    model: nn.Module | None,
    order: ClassOrder | None,
    *,
    is_trained: bool,
) -> Samples:
    """For a column of labels: class indices, other whole numbers in their order, or names."""
    classes = None if model is None else count_classes(model, data.read(0)[None])
    names, is_named = sorted(set(labels)), order is None and model_names(model) is not None
    are_numbers = all(re.fullmatch(r"-?\d+", name) for name in names)
    if are_numbers and not is_named and order is None:
        names.sort(key=int)
        if int(names[0]) >= 0 and int(names[-1]) < (classes or 2**31):
            return replace(data, labels=list(map(int, labels)))
    places = {name: place for place, name in enumerate(names)}
    data = replace(data, labels=[places[label] for label in labels])
    is_by_id = classes is not None and by_wordnet_id(Path(where), names, model, classes)
    if not (is_named or is_by_id) and classes not in (None, len(names)):
        raise InputError(
            f"{where} has {len(names)} different labels, {', '.join(map(repr, names[:6]))}, but "
            f"the model has {classes} classes. Check --label, or write the labels as its class "
            f"indices, from 0 to {(classes or 1) - 1}."
        )
    if are_numbers and not is_named and order is None:
        return replace(data, class_names=dict(enumerate(names)))
    spread = in_classes_of(
        model, classes, data.spread(), Path(where), names, order, is_trained=is_trained
    )
    return replace(spread, rows=data.rows)


def with_named_labels(
    data: Samples,
    labels: list[int],
    names: list[str],
    where: str,
    model: nn.Module | None,
    order: ClassOrder | None,
    *,
    is_trained: bool,
) -> Samples:
    """For labels that come with an order of their own, which holds unless the names say more."""
    classes = None if model is None else count_classes(model, data.read(0)[None])
    own = None if order else model_names(model)
    data = replace(data, labels=labels, class_names=dict(enumerate(names)))
    if own and Classes(own).are(names):
        return replace(data, class_names=dict(enumerate(own)))
    if own or by_wordnet_id(Path(where), names, model, classes):
        found = [names[label] for label in labels]
        return with_labels(data, found, where, model, None, is_trained=False)
    if model is not None and is_trained:
        require_own_head(model, data, where)
    return data


def orders(root: Path, folders: list[str], classes: int | None) -> dict[ClassOrder, list[int]]:
    """The folders' classes if 2 comes before 10, and if after. The usual order is first."""
    count = classes or len(folders)
    are_indices = all(folder.isdecimal() and int(folder) < count for folder in folders)
    if count != len(folders) and not are_indices:
        raise InputError(
            f"{root} has {len(folders)} class folders, but the model has {classes} classes. Name "
            "each folder by its class index or WordNet id, or add the missing ones, empty."
        )
    if not are_indices:
        padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in folders]
        return {"alphabetical": _ranks(folders), "numeric": _ranks(padded)}
    numbers = [int(folder) for folder in folders]
    as_text = _ranks([str(number) for number in range(count)])
    alphabetical = _ranks(folders) if count == len(folders) else [as_text[n] for n in numbers]
    return {"numeric": numbers, "alphabetical": alphabetical}


def _ranks(names: list[str]) -> list[int]:
    return torch.tensor(sorted(range(len(names)), key=names.__getitem__)).argsort().tolist()


def order_of(
    model: nn.Module, data: Samples, known: dict[ClassOrder, list[int]], *, is_trained: bool
) -> ClassOrder:
    """Each folder votes for the order in which the model gets more of its images right.

    The labels of ``data`` count the folders.
    """
    usual, other = known
    rows = [row for row in data.rows if len({o[data.labels[row]] for o in known.values()}) > 1]
    rows = rows[:PROBED_SAMPLES]
    leads: Counter[int] = Counter()
    for row, answer in zip(rows, _predictions(model, data, rows), strict=True):
        folder = data.labels[row]
        leads[folder] += (answer == known[other][folder]) - (answer == known[usual][folder])
    votes = Counter(other if lead > 0 else usual for lead in leads.values() if lead)
    if binom.sf(votes[other] - 1, votes.total(), 0.5) < LUCK:
        return other
    if is_trained and votes[other] > votes[usual] + 1:
        raise InputError(
            "The model's answers do not show whether folder 10 comes before folder 2. Add "
            "--class-order alphabetical if torchvision's ImageFolder labelled its training data, "
            "and otherwise --class-order numeric."
        )
    return usual


def require_own_head(model: nn.Module, data: Samples, name: str) -> None:
    """A head may have spare outputs, but one that answers with them was made for other data."""
    classes, count = count_classes(model, data[0][0][None]), data.class_count
    if classes > count:
        answers = _predictions(model, data, data.rows[:PROBED_SAMPLES])
        if sum(answer >= count for answer in answers) > len(answers) / 2:
            raise InputError(
                f"{name} has {count} classes, but the model answers with {classes}. "
                f"Name a model that was trained on {name}, or give its --weights."
            )


def _predictions(model: nn.Module, data: Samples, rows: Sequence[int]) -> list[int]:
    if not rows:
        return []
    x = torch.stack([data.read(row) for row in rows])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # findings about labels that are made up
        y = torch.zeros(len(x), dtype=torch.long)
        result = evaluate(model, (x, y), eps=0, bounds=None, effort="quick", progress=False)
    return result.prediction.tolist()
