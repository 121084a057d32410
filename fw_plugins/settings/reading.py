"""Reading a dataclass of settings from flags, from a YAML file or from a mapping.

Each value is read by its field's own reader, so a flag and a config mean exactly the same.
"""

import re
from argparse import Action, ArgumentTypeError
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter

from fw_plugins.errors import InputError, suggestion
from fw_plugins.settings.values import number, require_plausible, switch, text, whole

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

SettingsType = TypeVar("SettingsType", bound="DataclassInstance")
Config = str | PathLike[str] | Mapping[str, Any]

# ART's words for the same things, and one for --n that torchrun does not take for its own flags.
SYNONYMS = {"nb_epochs": "epochs", "max_iter": "steps", "samples": "n"}
MOST_LEVELS, MOST_VALUES = 20, 100_000
READERS: dict[Any, Callable[[Any], Any]] = {int: whole, float: number, bool: switch, str: text}


def _choices(field: Field[Any]) -> tuple[str, ...]:
    kinds = (field.type, *get_args(field.type))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def _reader(field: Field[Any]) -> Any:
    kinds, choices = (field.type, *get_args(field.type)), _choices(field)
    read = partial(_choice, choices) if choices else field.metadata["read"]
    read = read or next((READERS[kind] for kind in kinds if kind in READERS), None)
    return _explaining(field, read) if read else field.type


def _choice(choices: tuple[str, ...], value: object) -> str:
    word = str(value).lower()
    for choice in choices:
        if choice.lower() in (word, f"l{word}"):  # ART's norms are inf, 2 and 1
            return choice
    raise InputError(f"{value!r} is not one of {', '.join(choices)}.")


def _explaining(field: Field[Any], read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a reader that raises argparse's own error, since it hides any other's message."""

    def checked(value: Any) -> Any:
        if value == "null" and field.default is None and field.name != "fail_under":
            return None
        try:
            result = read(value)
            if isinstance(result, int):
                require_plausible(field.name, result)
            return result
        except InputError as error:
            raise ArgumentTypeError(str(error)) from None

    return checked


def flags_of(name: str) -> list[str]:
    """Return a setting's flag, and then those of its synonyms."""
    names = [name, *(synonym for synonym, meant in SYNONYMS.items() if meant == name)]
    return [f"--{word.replace('_', '-')}" for word in names]


class _PlainHelp(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        """Return a flag's help with its default, and without Python's type names."""
        if action.default is None or action.dest in ("help", "version"):
            return action.help or ""
        return f"{action.help} (default: {action.default})"


class Parser(ArgumentParser):
    """A jsonargparse parser whose flags are a dataclass's fields, and which raises InputError."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"formatter_class": _PlainHelp, "allow_abbrev": False, **options})
        self.flags = ["--config", "--help"]

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise an ``InputError`` with a remedy, in place of printing the usage and exiting."""
        message = " ".join(message.split())
        is_extra = message.lower().startswith("unrecognized")
        if is_extra and (flag := re.search(r" (--[^\s=]+)", message)):
            hint = suggestion(flag[1], self.flags) or " See --help."
            raise InputError(f"There is no option {flag[1]}.{hint}")
        if is_extra or "expected one arg" in message:
            message += ". Write several or negative numbers like --bounds=-1,1."
        raise InputError(message)

    def add_settings(self, kind: type[SettingsType]) -> None:
        """Add a flag for each field of ``kind``, or for a positional field its words."""
        for field in fields(kind):
            if field.metadata.get("positional"):
                self.add_argument(field.name, nargs="+", help=field.metadata["help"])
                continue
            self.flags += flags_of(field.name)
            form: dict[str, Any] = {}
            if field.type in (bool, bool | None):  # the flag alone means true
                form = {"nargs": "?", "const": True, "metavar": "true|false"}
            elif choices := _choices(field):
                form = {"metavar": "{" + ",".join(choices) + "}"}
            self.add_argument(
                *flags_of(field.name),
                type=_reader(field),
                default=field.default,
                help=field.metadata["help"],
                **form,
            )


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as text. YAML 1.1 would make 010 eight, and no false."""

    _depth = _values = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_guess = tag.endswith((":int", ":float", ":bool", ":timestamp", ":value"))
        return self.DEFAULT_SCALAR_TAG if is_guess else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count an alias as all that it stands for, since aliases can double on every line."""
        line, is_alias = self.peek_event().start_mark.line + 1, self.check_event(yaml.AliasEvent)  # type: ignore[no-untyped-call]
        before, self._depth = self._values, self._depth + 1
        if self._depth > MOST_LEVELS:
            raise InputError(
                f"Line {line} of the config nests over {MOST_LEVELS} levels deep. Flatten it."
            )
        node: Any = super().compose_node(parent, index)
        if is_alias:  # one that has no size yet lies inside what it stands for
            self._values += getattr(node, "size", MOST_VALUES)
        else:
            self._values += 1
            node.size = self._values - before
        if self._values > MOST_VALUES:
            raise InputError(
                f"By line {line}, the config holds over {MOST_VALUES:,} values, counting what its "
                "aliases repeat. Write out the settings that you need."
            )
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            parts = value.value if isinstance(value, yaml.SequenceNode) else []
            if isinstance(key, yaml.CollectionNode) or any(
                isinstance(part, yaml.SequenceNode) for part in parts
            ):
                raise InputError(f"Line {line} of the config nests lists. Write a flat one.")
            if key.value in lines:
                raise InputError(
                    f"The config sets {key.value} twice, on lines {lines[key.value]} and {line}. "
                    "Remove one."
                )
            lines[key.value] = line
        return super().construct_mapping(node, deep)


def read_mapping(config: Config) -> Mapping[str, Any]:
    """Return the keys and values of a YAML file, with the values still as text."""
    if isinstance(config, Mapping):
        return config
    try:
        content = yaml.load(Path(config).read_bytes(), _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(
            f"{config} is not valid YAML: {' '.join(str(error).split())} "
            "Save it as UTF-8, with one 'key: value' on each line."
        ) from None
    if not isinstance(content, Mapping):
        raise InputError(f"{config} holds no settings. Write one 'key: value' on each line.")
    return content


def read_settings(kind: type[SettingsType], config: Config) -> SettingsType:
    """Return the settings that a config gives. A key that is absent or null keeps its default.

    Args:
        kind: The dataclass of the settings.
        config: The path of a YAML file, or a mapping.

    Raises:
        InputError: If a key is unknown or set twice, or a value cannot be read.
    """
    known = [field.name for field in fields(kind)]
    values: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in read_mapping(config).items():
        name = str(key).replace("-", "_")
        name = SYNONYMS.get(name, name)
        if keys.setdefault(name, key) != key:
            raise InputError(
                f"The config sets {name} twice, as {keys[name]} and {key}. Remove one."
            )
        if name not in known:
            hint = suggestion(name, known) or f" The keys are: {', '.join(known)}."
            raise InputError(f"The config has the unknown key {key!r}.{hint}")
        if name == "fail_under" and value is None:  # as an unset CI variable leaves it
            raise InputError(
                "fail_under is blank, so nothing could fail. Give a share or remove it."
            )
        if value is not None:
            values[name] = value
    parser = Parser()
    parser.add_settings(kind)
    for name, value in values.items():
        try:
            values[name] = parser.parse_object({name: value}, defaults=False)[name]
        except (ArgumentError, ArgumentTypeError, InputError) as error:
            raise InputError(f"The config's {keys[name]} is wrong: {error}") from None
    return kind(**values)
