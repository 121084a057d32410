"""From a YAML file, a mapping and flags to one of the settings' dataclasses."""

from argparse import Action, ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, fields
from difflib import get_close_matches
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter

from fw_plugins.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")
Config = str | PathLike[str] | Mapping[str, Any]

# ART's words for the same things.
SYNONYMS = {"nb_epochs": "epochs", "max_iter": "steps"}


def suggestion(name: str, known: Iterable[str]) -> str:
    by_lower_case = {other.lower(): other for other in known}
    near = get_close_matches(name.lower(), by_lower_case, cutoff=0.6)
    return f" Did you mean {' or '.join(by_lower_case[other] for other in near)}?" if near else ""


def _reader(field: Field[Any]) -> Any:
    kinds = (field.type, *get_args(field.type))
    choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
    read = partial(_choice, choices) if choices else field.metadata["read"]
    return _explaining(read) if read else field.type


def _choice(choices: tuple[str, ...], value: object) -> str:
    word = str(value).lower()
    for choice in choices:
        if choice.lower() in (word, f"l{word}"):  # ART's norms are inf, 2 and 1
            return choice
    raise InputError(f"{value!r} is not one of {', '.join(choices)}.")


def _explaining(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """argparse replaces the message of any other kind of error."""

    def checked(value: Any) -> Any:
        try:
            return read(value)
        except InputError as error:
            raise ArgumentTypeError(str(error)) from None

    return checked


class _PlainHelp(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        """Without Python's type names."""
        is_shown = action.default is not None and action.dest != "help"
        return f"{action.help}{f' (default: {action.default})' * is_shown}"


class Parser(ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"formatter_class": _PlainHelp, **options})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        is_spacing = message.lower().startswith("unrecognized") or "expected one arg" in message
        hint = ". Write several or negative numbers like --bounds=-1,1." * is_spacing
        raise InputError(" ".join(message.split()) + hint)

    def add_settings(self, kind: type[Record]) -> None:
        for field in fields(kind):
            self.add_argument(
                f"--{field.name.replace('_', '-')}",
                type=_reader(field),
                default=field.default,
                help=field.metadata["help"],
            )


def read_mapping(config: Config) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    try:
        content = yaml.safe_load(Path(config).read_bytes())
    except yaml.YAMLError as error:
        raise InputError(
            f"{config} is not valid YAML: {' '.join(str(error).split())} "
            "Save it as UTF-8, with one 'key: value' on each line."
        ) from None
    if not isinstance(content, Mapping):
        raise InputError(f"{config} holds no settings. Write one 'key: value' on each line.")
    return content


def read_settings(kind: type[Record], config: Config) -> Record:
    """A key that is null keeps its default."""
    known = [field.name for field in fields(kind)]
    values: dict[str, Any] = {}
    for key, value in read_mapping(config).items():
        name = SYNONYMS.get(key, str(key).replace("-", "_"))
        if name not in known:
            hint = suggestion(name, known) or f" The keys are: {', '.join(known)}."
            raise InputError(f"The config has the unknown key {key!r}.{hint}")
        if name == "fail_under" and value is None:  # as an unset CI variable leaves it
            raise InputError(
                "fail_under is blank, so nothing could fail. Give a share or remove it."
            )
        if value is not None:
            values[name] = str(value) if isinstance(value, PathLike) else value
    parser = Parser()
    parser.add_settings(kind)
    try:
        parsed = parser.parse_object(values)
    except (ArgumentError, ArgumentTypeError) as error:
        parser.error(str(error))
    return kind(**{name: parsed[name] for name in values})
