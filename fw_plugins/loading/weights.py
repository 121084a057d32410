"""Finding a network's weights in a checkpoint, whatever wrapped it when it was saved."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fw_plugins.errors import InputError
from fw_plugins.loading.checkpoints import read_checkpoint

Weights = dict[str, Tensor]

DEEPEST_NEST = 4
# What training keeps beside a network: a loss's class weights, metrics, an average's counters.
TRAINING_STATE = re.compile(
    r"criteri|loss|metric|class_weight|pos_weight|(^|\.)(n_averaged|num_updates|initted|step)$"
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    nests: dict[str, Weights]
    """Each state dict, by the dotted keys that lead to it."""
    key: str | None

    @classmethod
    def read(cls, path: Path, key: str | None) -> "Checkpoint":
        content = read_checkpoint(path)
        if key is None and isinstance(content, Mapping) and "format_version" in content:
            content = content.get("model", content)  # one of our own
        if not (nests := dict(_nests(content))):
            raise InputError(f"{path} holds no state dict. Save model.state_dict() to it.")
        return cls(path, nests, key)

    @property
    def largest(self) -> Weights:
        """For a source that must size the network before any name can be matched."""
        named = [held for nest, held in self.nests.items() if f".{self.key}." in f".{nest}"]
        return max(named or self.nests.values(), key=len)

    def load_into(self, network: nn.Module) -> None:
        """Every weight must find its place, or the figures would be those of another model."""
        own = network.state_dict()
        expected = {_uncompiled(name): value for name, value in own.items()}
        places = self._places(expected)
        nest, prefix = self._chosen(places)
        weights = _under(prefix, self.nests[nest])
        weights = {
            n: w for n, w in weights.items() if n in expected or not TRAINING_STATE.search(n)
        }
        names = {_uncompiled(name): name for name in own}
        try:
            network.load_state_dict({names.get(name, name): w for name, w in weights.items()})
        except RuntimeError as error:
            reasons = "; ".join(line.strip()[:160] for line in str(error).splitlines()[1:3])
            raise InputError(
                f"The weights in {self.path} do not fit the model ({reasons}). "
                "Name the architecture that they were trained in."
            ) from None
        copies = tuple(start for within, start in places if within == nest)
        others = {n: w for n, w in self.nests[nest].items() if not n.startswith(copies)}
        if self.key is None and (left := [n for n in others if not _is_for_training(n, others)]):
            raise InputError(
                f"The weights in {self.path} do not fit the model, which has no place for "
                f"{', '.join(left[:3])}. Name the whole architecture, or if those served only "
                f"training, add --weights-key {(nest + prefix)[:-1]}."
            )

    def _places(self, expected: Weights) -> list[tuple[str, str]]:
        """The nests and prefixes under which most of the expected names and shapes lie."""
        scores: Counter[tuple[str, str]] = Counter()
        for nest, weights in self.nests.items():
            for name, value in weights.items():
                for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
                    if (own := expected.get(name[cut:])) is not None:
                        fits = nn.parameter.is_lazy(own) or own.shape == value.shape
                        scores[nest, name[:cut]] += 1 + fits
        if not scores and len(self.nests) > 1:
            raise InputError(
                f"{self.path} holds several sets of weights, and they do not fit the model. "
                "Name the architecture that they were trained in."
            )
        if not scores:  # loading then names what is missing
            return [(nest, "") for nest in self.nests]
        if self.key is not None:
            return [place for place, _ in scores.most_common()]
        return [place for place, score in scores.items() if score == max(scores.values())]

    def _chosen(self, places: list[tuple[str, str]]) -> tuple[str, str]:
        keys = " or ".join((nest + prefix)[:-1] or "''" for nest, prefix in places[:6])
        if self.key is not None:
            named = [place for place in places if f".{self.key}." in "." + "".join(place)]
            exact = [place for place in places if "".join(place)[:-1] == self.key]
            if not (places := exact or named):
                raise InputError(
                    f"{self.path} has no weights for the model under {self.key!r}. "
                    f"Set --weights-key to {keys}."
                )
        sets = [_under(prefix, self.nests[nest]) for nest, prefix in places]
        whole = [weights for weights in sets if len(weights) >= len(sets[0])]
        if not all(_are_equal(sets[0], weights) for weights in whole[1:]):
            raise InputError(
                f"{self.path} holds several sets of weights, such as plain and averaged ones. "
                f"Choose with --weights-key {keys}."
            )
        return places[0]


def _nests(content: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    if not isinstance(content, Mapping) or len(keys) > DEEPEST_NEST:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    if weights := {_uncompiled(k): v for k, v in named.items() if isinstance(v, Tensor)}:
        yield "".join(f"{key}." for key in keys), weights
    for key, value in named.items():
        yield from _nests(value, (*keys, key))


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _are_equal(one: Weights, other: Weights) -> bool:
    return all(name in other and torch.equal(value, other[name]) for name, value in one.items())


def _is_for_training(name: str, others: Weights) -> bool:
    """A weighted loss of any name stores one vector, while a layer has a matrix or a bias."""
    module, _, last = name.rpartition(".")
    is_lone_vector = others[name].ndim == 1 and len(_under(f"{module}.", others)) == 1
    return bool(TRAINING_STATE.search(name)) or (last == "weight" and is_lone_vector)
