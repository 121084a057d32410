"""The matching of a source's classes to a model's outputs, for ``load_data``.

Names decide where the model has any. Otherwise the classes count in a customary order, and where
there are two customs, the model's answers show which one it learned.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor, nn
from torchvision.models import ResNet18_Weights

from fw_plugins.data.labels import ClassNames, as_name, imagenet_ids
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import device_of, estimator_of
from fw_plugins.sources.samples import IndexedDataset
from fw_plugins.tables.estimators import classes_of

ClassOrder = Literal["numeric", "alphabetical", "names"]

ASKED_SAMPLES = 128

PROBE_BATCH = 4
# The less usual order is taken if chance would favour it so much less often than this.
ORDER_LEVEL = 0.01
# A reading of ImageNet's classes must get this share of the images right. Chance gets 0.001.
LEAST_IMAGENET_ACCURACY = 0.1


@dataclass(frozen=True)
class ClassMatcher:
    """Gives the samples of one source the model's class indices as their labels.

    Attributes:
        where: The source's name, for errors.
        model: The model, if there is one.
        names: The names of the model's classes, if it has any and they are to count.
        order: The order that the user chose for the classes.
        is_trained: Whether the model's answers say something about these classes.
        follows_training: Whether the source goes with training data, whose labels are settled.
    """

    where: str
    model: nn.Module | None
    names: ClassNames | None
    order: ClassOrder | None
    is_trained: bool
    follows_training: bool = False

    def count(self, data: IndexedDataset) -> int | None:
        """Return the number of the model's classes, or None without a model."""
        return None if self.model is None else count_classes(self.model, data.read(0)[None])

    def match_folders(self, data: IndexedDataset, folders: list[str]) -> IndexedDataset:
        """Match classes that have names but no order. The labels of ``data`` count ``folders``."""
        matched = self._by_name(data, folders) or self._by_wordnet_id(data, folders)
        return matched or self._by_order(data, folders, self._orders(folders, self.count(data)))

    def match_column(self, data: IndexedDataset, column: Sequence[Any]) -> IndexedDataset:
        """Match a table's column of labels, which holds names, indices or other whole numbers."""
        self._require_one_reading(set(column))
        labels = list(map(as_name, column))
        names = sorted(set(labels))
        fractions = [name for name in names if re.fullmatch(r"-?\d*[.,]\d+(e[-+]?\d+)?", name)]
        if fractions and not (self.order or (self.names and self.names.could_be_names(names))):
            raise InputError(
                f"{self.where} has labels such as {fractions[0]}, which look like values. Add "
                "--task regression, or if they are classes, --class-order numeric."
            )
        is_numbered = self.names is None and all(re.fullmatch(r"-?\d+", name) for name in names)
        if is_numbered and self.order is None:
            names.sort(key=int)
            are_indices = int(names[0]) >= 0 and int(names[-1]) < (self.count(data) or 2**31)
            if are_indices or self.follows_training:
                # A model that comes later may have these numbers as its names.
                kept = {int(name): name for name in names} if self.model is None else {}
                return replace(data, labels=list(map(int, labels)), class_names=kept)
        places = {name: place for place, name in enumerate(names)}
        data = replace(data, labels=[places[label] for label in labels])
        if matched := self._by_name(data, names) or self._by_wordnet_id(data, names):
            return matched
        count = self.count(data)
        if count not in (None, len(names)) and not _are_indices(names, count):
            raise InputError(
                f"{self.where} has {len(names)} different labels, "
                f"{', '.join(map(repr, names[:6]))}, but the model has {count} classes. Check "
                f"--label, or write the labels as its class indices, from 0 to {(count or 1) - 1}."
            )
        if is_numbered and self.order is None:
            return replace(data, class_names=dict(enumerate(names)))
        return self._by_order(data, names, self._orders(names, count))

    def match_indices(self, data: IndexedDataset, names: list[str]) -> IndexedDataset:
        """Match labels that are numbers already, and stand for ``names`` if the source has any.

        The source's own order holds, unless the names or the user say otherwise.
        """
        if self.names is not None:
            return self._by_name(data, names) or data
        data = replace(data, class_names=dict(enumerate(names)))
        if not names or not 0 <= min(data.labels) <= max(data.labels) < len(names):
            return data
        if matched := self._by_wordnet_id(data, names):
            return matched
        has_numbers = any(re.search(r"\d", name) for name in names)
        # Names in alphabetical order come from folders, and leave the same doubt as those.
        if self.order == "alphabetical" or (has_numbers and (self.order or names == sorted(names))):
            count = self.count(data)
            orders = self._orders(names, count if _are_indices(names, count) else None)
            if self.order is None:
                orders = {"alphabetical": list(range(len(names))), "numeric": orders["numeric"]}
            data = self._by_order(data, names, orders)
        self.require_own_head(data)
        return data

    def require_own_head(self, data: IndexedDataset) -> None:
        """Refuse a model that mostly answers with spare outputs, as it was made for other data."""
        count = self.count(data) if self.is_trained else None
        if count is None or count <= data.class_count:
            return
        answers = self._answers(data, data.rows[:ASKED_SAMPLES])
        if sum(answer >= data.class_count for answer in answers) > len(answers) / 2:
            raise InputError(
                f"{self.where} has {data.class_count} classes, but the model answers with "
                f"{count}. Name a model that was trained on {self.where}, or give its --weights."
            )

    def match_imagenet(self, data: IndexedDataset, ids: list[str]) -> IndexedDataset:
        """Match ImageNet's classes. The labels of ``data`` count the WordNet ``ids``."""
        count = self.count(data) or len(imagenet_ids())
        if self.names is not None and self.names.could_be_names(ids):
            return self._by_name(data, ids) or data
        if matched := self._by_wordnet_id(data, ids, count):
            return matched
        raise InputError(
            f"imagenet has 1,000 classes, but the model has {count:,} whose WordNet ids are "
            "unknown. Name a model with ImageNet's head, or give a folder of its classes as --data."
        )

    def _require_one_reading(self, labels: set[Any]) -> None:
        """Refuse a column of numbers that means other classes as names than as indices."""
        names = self.names
        is_settled = self.order == "names" or self.follows_training
        if names is None or is_settled or any(isinstance(label, str) for label in labels):
            return
        if names.could_be_indices(labels) and names.could_be_names(labels):
            for text in sorted(map(as_name, labels)):
                if (index := names.index(text)) != int(text):
                    raise InputError(
                        f"The label {text} in {self.where} may be an index, or the name of the "
                        f"model's class {index}. For indices, add --class-order numeric. For "
                        "names, add --class-order names."
                    )

    def _by_name(self, data: IndexedDataset, names: list[str]) -> IndexedDataset | None:
        if self.names is None:
            return None
        if (
            names
            and not self.names.candidates(names[0])
            and (by_id := self._by_wordnet_id(data, names))
        ):
            return replace(by_id, class_names=self.names.by_index)
        labels = np.asarray(data.labels)
        if self.order == "names" and not names:
            labels = labels.astype(str)
        found = self.names.indices(labels, dict(enumerate(names)), are_all=True)
        about = data.about | {"class order": "by name"}
        return replace(data, labels=found.tolist(), class_names=self.names.by_index, about=about)

    def _by_wordnet_id(
        self, data: IndexedDataset, names: list[str], count: int | None = None
    ) -> IndexedDataset | None:
        """Match names such as n01440764, if the model's classes have such ids."""
        if not any(re.fullmatch(r"n\d{8}", name) for name in names):
            return None
        count = count or self.count(data)
        own = self.model.wordnet_ids if isinstance(self.model, LoadedModel) else None
        ids = {name: index for index, name in enumerate(own or imagenet_ids())}
        has_background = not own and count == len(ids) + 1
        if count != len(ids) and not has_background:
            return None
        for name in names:
            if name not in ids:
                raise InputError(
                    f"{name} in {self.where} is none of the model's classes. Move it away."
                )
        labels = [ids[names[place]] for place in data.labels]
        first = self._first_imagenet_class(replace(data, labels=labels)) if has_background else 0
        return replace(
            data,
            labels=[first + label for label in labels],
            class_names=dict(enumerate(own or ResNet18_Weights.DEFAULT.meta["categories"], first)),
        )

    def _first_imagenet_class(self, data: IndexedDataset) -> int:
        """Return 1 if a model with 1,001 classes has its background first, and 0 if last."""
        rows = data.spread().rows[:ASKED_SAMPLES]
        answers = self._answers(data, rows)
        shifts = Counter(
            answer - data.labels[row] for row, answer in zip(rows, answers, strict=True)
        )
        best = max((0, 1), key=shifts.__getitem__)
        if (
            shifts[best] < LEAST_IMAGENET_ACCURACY * len(rows)
            or shifts[best] <= 2 * shifts[1 - best]
        ):
            raise InputError(
                "ImageNet has 1,000 classes, but the model has 1,001, and its answers do not show "
                "which one is the background. Check its preprocessing, or list its classes as "
                "LoadedModel(model, wordnet_ids=...)."
            )
        return best

    def _orders(self, names: list[str], count: int | None) -> dict[ClassOrder, list[int]]:
        """Return each name's class if 2 comes before 10, and if after. The usual order is first."""
        count = count or len(names)
        if _are_indices(names, count):
            numbers = [int(name) for name in names]
            as_text = _ranks([str(number) for number in range(count)])
            alphabetical = _ranks(names) if count == len(names) else [as_text[n] for n in numbers]
            return {"numeric": numbers, "alphabetical": alphabetical}
        if count != len(names):
            raise InputError(
                f"{self.where} has {len(names)} class folders, but the model has {count} classes. "
                "Name each folder by its class index or WordNet id, or add the missing ones, empty."
            )
        padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
        return {"alphabetical": _ranks(names), "numeric": _ranks(padded)}

    def _by_order(
        self, data: IndexedDataset, names: list[str], orders: dict[ClassOrder, list[int]]
    ) -> IndexedDataset:
        order = self.order or self._learned_order(data, orders)
        indices = orders[order]
        return replace(
            data,
            labels=[indices[place] for place in data.labels],
            class_names=dict(zip(indices, names, strict=True)),
            about=data.about | {"class order": order},
        )

    def _learned_order(
        self, data: IndexedDataset, orders: dict[ClassOrder, list[int]]
    ) -> ClassOrder:
        """Let each class vote for the order in which the model gets more of its samples right."""
        usual, other = orders
        if self.model is None or orders[usual] == orders[other]:
            return usual
        places = {row: data.labels[row] for row in data.spread().rows}
        rows = [
            row for row, place in places.items() if orders[usual][place] != orders[other][place]
        ]
        rows = rows[:ASKED_SAMPLES]
        leads: Counter[int] = Counter()
        for row, answer in zip(rows, self._answers(data, rows), strict=True):
            place = places[row]
            leads[place] += (answer == orders[other][place]) - (answer == orders[usual][place])
        votes = Counter(other if lead > 0 else usual for lead in leads.values() if lead)
        if binom.sf(votes[other] - 1, votes.total(), 0.5) < ORDER_LEVEL:
            return other
        if self.is_trained and votes[other] > votes[usual] + 1:
            raise InputError(
                "The model's answers do not show whether folder 10 comes before folder 2. Add "
                "--class-order alphabetical if torchvision's ImageFolder labelled its training "
                "data, and otherwise --class-order numeric."
            )
        return usual

    def _answers(self, data: IndexedDataset, rows: Sequence[int]) -> list[int]:
        """Return the class that the model predicts for each of ``rows``."""
        if self.model is None or not rows:
            return []
        x = torch.stack([data.read(row) for row in rows])
        device = device_of(self.model, x.device)
        with eval_mode(self.model), seeded(0, device):
            model = probe(self.model, x, PROBE_BATCH)
            answers = [model.predict(batch) for batch in x.split(PROBE_BATCH)]
        return torch.cat(answers).tolist()


def _are_indices(names: list[str], count: int | None) -> bool:
    return all(name.isdecimal() and int(name) < (count or len(names)) for name in names)


def _ranks(names: list[str]) -> list[int]:
    """Return the position of each name in sorted order."""
    ranks: list[int] = np.argsort(sorted(range(len(names)), key=names.__getitem__)).tolist()
    return ranks


def count_classes(model: nn.Module, x: Tensor, batch_size: int | None = None) -> int:
    """Return the number of classes of ``model``, which may be called on a few of the inputs."""
    if (estimator := estimator_of(model)) is not None:
        return len(classes_of(estimator))
    with eval_mode(model), seeded(0, device_of(model, x.device)):
        return probe(model, x, batch_size or PROBE_BATCH, pads=False).classes
