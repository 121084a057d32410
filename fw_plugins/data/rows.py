"""Samples from data that has rows and columns: tables, and Hugging Face's data sets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fw_plugins.data.classes import ClassOrder, with_labels, with_named_labels
from fw_plugins.data.hugging_face import inputs_of, labels_of, split_of
from fw_plugins.data.images import Images
from fw_plugins.data.labels import as_name, is_hugging_face
from fw_plugins.data.listings import listed_images
from fw_plugins.data.preprocessing import Fit
from fw_plugins.data.samples import Samples
from fw_plugins.data.tables import Table, features, labelled
from fw_plugins.errors import InputError, InputTypeError


@dataclass(frozen=True)
class Rows:
    """The fields are the arguments of ``load_data``."""

    model: nn.Module | None
    fit: Fit
    split: str
    order: ClassOrder | None
    white: float | None
    label: str | None
    ignore: list[str]
    images: str | Path | None

    def require_unused(self, where: object) -> None:
        for name in ("label", "ignore", "images"):
            if getattr(self, name):
                raise InputError(f"--{name} is for tables, but {where} is none. Leave it out.")

    def of_object(self, data: Any) -> Samples:
        if is_hugging_face(data):
            return self.of_dataset(data, "the data set")
        if hasattr(data, "iloc") and hasattr(data, "columns"):
            return self.of_table(data, "the table", Path())
        raise InputTypeError(
            "load_data takes a name, a path, a Hugging Face data set or a pandas table, but this "
            f"is a {type(data).__name__}. Pass a Dataset or a pair (x, y) straight to evaluate."
        )

    def of_table(self, frame: Any, where: str, folder: Path) -> Samples:
        table = labelled(frame, where, self.label, self.ignore, self.split)
        return self._with_labels(self._inputs(table, folder), table.labels, where)

    def of_dataset(self, data: Any, where: str) -> Samples:
        data = split_of(data, where, self.split)
        column, labels, names = labels_of(data, where, self.label)
        inputs = inputs_of(data, where, self.fit, self.white)
        if inputs is None:
            table = labelled(data.to_pandas(), where, column, self.ignore, self.split)
            inputs = self._inputs(table, Path())
            labels = [labels[row] for row in table.cells.index]
        if names is not None:
            return with_named_labels(
                inputs,
                labels,
                names,
                where,
                self.model,
                self.order,
                is_trained=self.split == "test",
            )
        return self._with_labels(inputs, list(map(as_name, labels)), where)

    def _inputs(self, table: Table, folder: Path) -> Samples:
        root = folder if self.images is None else Path(self.images)
        files = listed_images(table, root, is_required=self.images is not None)
        if files is None:
            return features(table, self.model)
        read = Images(root, files, self.fit, self.white)
        about = {"preprocessing": self.fit.describe(read(0), is_image=True)}
        return Samples(read, (), range(len(files)), {}, files, about)

    def _with_labels(self, inputs: Samples, labels: list[str], where: str) -> Samples:
        is_trained = self.split == "test"
        return with_labels(inputs, labels, where, self.model, self.order, is_trained=is_trained)
