"""A network's weights in a file, whatever wrapped the network when it was saved.

No code in the file is ever run.
"""

import json
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fw_plugins.errors import InputError
from fw_plugins.models.loaded import LoadedModel, Normalize
from fw_plugins.settings.values import numbers
from fw_plugins.sources.programs import format_of

# The arguments of ``load_model`` that a checkpoint of ours keeps.
PREPROCESSING_KEYS = ("mean", "std", "size", "preprocessing")
# Plain values that training scripts leave beside the weights, by the names that files give them.
PATHS = "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath"
PLAIN = {
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "pathlib": PATHS,
    "pathlib._local": PATHS,
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "builtins": "dict float frozenset int list range slice",
}
StateDict = dict[str, Tensor]

MOST_NESTED_KEYS = 4
# What training keeps beside a network: a loss's class weights, metrics, an average's counters.
TRAINING_STATE = re.compile(
    r"criteri|loss|metric|class_weight|pos_weight|(^|\.)(n_averaged|num_updates|initted|step)$"
)


class _Skipped:
    """A stand-in for a plain value, so that not even its own class runs on the file's bytes."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


STAND_INS: list[Any] = [
    *((_Skipped, f"{module}.{name}") for module, names in PLAIN.items() for name in names.split()),
    (lambda *arguments: {}, "collections.defaultdict"),
    (lambda *arguments: [], "collections.deque"),
]


def read_checkpoint(path: Path) -> Any:
    """Return the contents of a safetensors file or a file of ``torch.save``, on the CPU.

    Raises:
        InputError: If the file is missing, damaged or something else, or could run code.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of the weights.")
    with path.open("rb") as file:
        head = file.read(64)
    is_safetensors = head[8:9] == b"{"
    if not is_safetensors and head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(
            f"{path} is an HTML page, not weights: a download failed. "
            "Delete it, and download the file again, in a browser if need be."
        )
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not weights. Run git lfs pull.")
    try:
        if is_safetensors:
            return load_file(path)
        with torch.serialization.safe_globals(STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        if kind := format_of(path):
            raise InputError(
                f"{path} is a whole {kind} model, and loading it could run any code. If you trust "
                f"it, leave out --weights and give --model program:{path}"
            ) from None
        if "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run any code. "
                "Save only the weights: torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(
            f"{path} is truncated, damaged or not a weights file. Download or copy it again."
        ) from None


class _Place(NamedTuple):
    """Where a network's weights may lie: in which state dict, and under which prefix in it."""

    keys: str
    prefix: str

    @property
    def name(self) -> str:
        """What the user writes as ``--weights-key``."""
        return (self.keys + self.prefix).removesuffix(".")


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a weights file.

    Attributes:
        path: The file.
        state_dicts: Each state dict in it, by the dotted keys that lead to it.
        key: The set of weights that the user chose, if any.
        schema: The training data's classes, columns and preprocessing, if our trainer wrote it.
    """

    path: Path
    state_dicts: dict[str, StateDict]
    key: str | None
    schema: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, key: str | None) -> "Checkpoint":
        """Read the file at ``path``, from which the user wants the weights under ``key``."""
        content = read_checkpoint(path)
        is_ours = isinstance(content, Mapping) and "format_version" in content
        schema = _schema_of(content, path) if is_ours else {}
        if is_ours and key is None:
            content = content.get("model", content)
        if not (state_dicts := dict(_state_dicts(content))):
            raise InputError(f"{path} holds no state dict. Save model.state_dict() to it.")
        return cls(path, state_dicts, key, schema)

    @property
    def largest(self) -> StateDict:
        """The likeliest state dict, for a source that must size the network before it exists."""
        chosen = [found for keys, found in self.state_dicts.items() if _has_key(keys, self.key)]
        return max(chosen or self.state_dicts.values(), key=len)

    def load_into(self, model: LoadedModel) -> None:
        """Load the weights. Each must find its place, or the figures would be another model's.

        The state of a whole ``LoadedModel`` also brings the normalisation that it was trained with.

        Raises:
            InputError: If no set of weights fits, or several different ones do.
        """
        network = model.network
        own_weights = network.state_dict()
        own_names = {_uncompiled(name): name for name in own_weights}
        places = self._places({name: own_weights[own] for name, own in own_names.items()})
        place = self._choose(places)
        weights = {
            own_names.get(name, name): weight
            for name, weight in self._at(place).items()
            if name in own_names or not TRAINING_STATE.search(name)
        }
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            reasons = "; ".join(line.strip()[:160] for line in str(error).splitlines()[1:3])
            raise InputError(
                f"The weights in {self.path} do not fit the model ({reasons}). "
                "Name the architecture that they were trained in."
            ) from None
        if self.key is None:
            normalization = self._normalization_beside(place)
            self._require_no_other_layers(place, places, normalization)
            if normalization:
                model.normalize = Normalize(*(part.tolist() for part in normalization.values()))

    def _at(self, place: _Place) -> StateDict:
        return _under(place.prefix, self.state_dicts[place.keys])

    def _places(self, expected: StateDict) -> list[_Place]:
        """Return the places under which most of the expected names and shapes lie."""
        scores: Counter[_Place] = Counter()
        for keys, weights in self.state_dicts.items():
            for name, value in weights.items():
                for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
                    if (own := expected.get(name[cut:])) is not None:
                        fits = nn.parameter.is_lazy(own) or own.shape == value.shape
                        scores[_Place(keys, name[:cut])] += 2 if fits else 1
        if not scores and len(self.state_dicts) > 1:
            raise InputError(
                f"{self.path} holds several sets of weights, and they do not fit the model. "
                "Name the architecture that they were trained in."
            )
        if not scores:  # loading then names what is missing
            return [_Place(keys, "") for keys in self.state_dicts]
        least = max(scores.values()) if self.key is None else 0
        return [place for place, score in scores.most_common() if score >= least]

    def _choose(self, places: list[_Place]) -> _Place:
        """Return the place that the user named, or the only one apart from equal copies."""
        options = " or ".join(place.name or "''" for place in places[:6])
        if self.key is not None:
            named = [place for place in places if _has_key(place.name, self.key)]
            places = [place for place in places if place.name == self.key] or named
        if not places:
            raise InputError(
                f"{self.path} has no weights for the model under {self.key!r}. "
                f"Set --weights-key to {options}."
            )
        best, *others = map(self._at, places)
        if any(len(other) >= len(best) and not _are_equal(best, other) for other in others):
            raise InputError(
                f"{self.path} holds several sets of weights, such as plain and averaged ones. "
                f"Choose with --weights-key {options}."
            )
        return places[0]

    def _normalization_beside(self, place: _Place) -> StateDict:
        """Return the mean and the std by name, if the place is a ``LoadedModel``'s network."""
        if not f".{place.prefix}".endswith(".network."):
            return {}
        weights, owner = self.state_dicts[place.keys], place.prefix.removesuffix("network.")
        names = [f"{owner}normalize.{part}" for part in ("mean", "std")]
        is_ours = all(name in weights and weights[name].ndim == 1 for name in names)
        return {name: weights[name] for name in names} if is_ours else {}

    def _require_no_other_layers(
        self, place: _Place, copies: list[_Place], used: StateDict
    ) -> None:
        """Refuse a state dict that has layers beside the network's, such as a separate head."""
        prefixes = (*used, *(copy.prefix for copy in copies if copy.keys == place.keys))
        weights = self.state_dicts[place.keys].items()
        others = {name: weight for name, weight in weights if not name.startswith(prefixes)}
        if layers := [name for name in others if not _is_training_state(name, others)]:
            raise InputError(
                f"The weights in {self.path} do not fit the model, which has no place for "
                f"{', '.join(layers[:3])}. Name the whole architecture, or if those served only "
                f"training, add --weights-key {place.name}."
            )


def _state_dicts(content: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(content, Mapping) or len(keys) > MOST_NESTED_KEYS:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    if weights := {_uncompiled(k): v for k, v in named.items() if isinstance(v, Tensor)}:
        yield "".join(f"{key}." for key in keys), weights
    for key, value in named.items():
        yield from _state_dicts(value, (*keys, key))


def _has_key(dotted: str, key: str | None) -> bool:
    return f".{key}." in f".{dotted}."


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _under(prefix: str, weights: StateDict) -> StateDict:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _are_equal(one: StateDict, other: StateDict) -> bool:
    return all(name in other and torch.equal(value, other[name]) for name, value in one.items())


def _is_training_state(name: str, others: StateDict) -> bool:
    """A weighted loss of any name stores one vector, while a layer has a matrix or a bias."""
    module, _, last = name.rpartition(".")
    is_lone_vector = others[name].ndim == 1 and len(_under(f"{module}.", others)) == 1
    return bool(TRAINING_STATE.search(name)) or (last == "weight" and is_lone_vector)


def _schema_of(checkpoint: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return what a checkpoint of any format says of its training data.

    Before format 3, only the run's manifest has the flags that set the preprocessing.
    """
    schema, manifest = dict(checkpoint.get("schema") or {}), path.with_name("run.json")
    if checkpoint["format_version"] < 3 and manifest.is_file():
        flags = json.loads(manifest.read_bytes()).get("about", {})
        if " " in flags.get("preprocessing", ""):  # the report's own words have taken its place
            del flags["preprocessing"]
        readers: dict[str, Any] = {
            "mean": numbers,
            "std": numbers,
            "size": int,
            "preprocessing": str,
        }
        schema["preprocessing"] = {
            n: readers[n](flags[n]) for n in PREPROCESSING_KEYS if n in flags
        }
    return schema
