"""Arguments in, exit code out. A command's module, and with it torch, loads only when it runs."""

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from dataclasses import fields
from importlib import import_module
from typing import Any

from fw_plugins.errors import DivergedError, InputError
from fw_plugins.hosts import MissingHostError
from fw_plugins.settings.commands import (
    CheckAttack,
    Demo,
    Diagnose,
    Evaluate,
    Leaderboard,
    Report,
    Train,
)
from fw_plugins.settings.reading import Parser, flags_of, read_settings
from fw_plugins.settings.values import suggestion
from fw_plugins.version import __version__

COMMANDS: dict[str, Any] = {
    "demo": Demo,
    "evaluate": Evaluate,
    "train": Train,
    "diagnose": Diagnose,
    "check-attack": CheckAttack,
    "leaderboard": Leaderboard,
    "report": Report,
}
FAILED, BAD_INPUT, BELOW_THRESHOLD, INTERRUPTED = 1, 2, 3, 130
PATH_MISTAKES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except (InputError, MissingHostError) as error:
        # A loading process's error arrives below its traceback.
        return _fail(str(error).rpartition(f"{type(error).__name__}: ")[2], BAD_INPUT)
    except PATH_MISTAKES as error:
        return _fail(f"{error.strerror or error}: {error.filename}. Check the path.", BAD_INPUT)
    except OSError as error:
        return _fail(f"{error}. Finished work is kept: mend that and repeat the command.", FAILED)
    except DivergedError as error:
        return _fail(str(error), FAILED)
    except KeyboardInterrupt:
        return _fail("Interrupted. With --out, the same command resumes.", INTERRUPTED)


def _fail(message: str, code: int) -> int:
    print("fw-plugins:", *message.split(), file=sys.stderr)
    return code


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        return _overview(arguments)
    name, *flags = arguments
    kind = COMMANDS[name]
    parser = Parser(prog=f"fw-plugins {name}", description=kind.__doc__, usage="%(prog)s [options]")
    if kind is Report:
        parser.add_argument("runs", nargs="+", help="run folders")
    else:
        parser.add_argument("--config", help="a YAML file with these settings; flags override it")
    parser.add_settings(kind)
    known = [flag for field in fields(kind) for flag in flags_of(field.name)]
    known += ["--config", "--help"]
    named = [flag.partition("=")[0] for flag in flags if flag.startswith("--")]
    if named.count("--config") > 1:
        raise InputError("--config is given twice, and only one would count. Merge the files.")
    for flag in named:
        if flag not in known:
            raise InputError(
                f"{name} has no option {flag}.{suggestion(flag, known) or ' See --help.'}"
            )
    given = parser.parse_args(flags, defaults=False)
    stored = vars(read_settings(kind, given.get("config") or {}))
    settings = kind(**{key: given.get(key, value) for key, value in stored.items()})
    command = import_module(f"fw_plugins.cli.{name.replace('-', '_')}").run
    passed = command(settings, *given.get("runs", []))
    return BELOW_THRESHOLD if passed is False else 0


def _overview(arguments: list[str]) -> int:
    parser = ArgumentParser(
        prog="fw-plugins",
        description="\n".join(f"{name:<14}{kind.__doc__}" for name, kind in COMMANDS.items()),
        epilog="Exit codes: 0 done, 1 failed, 2 bad input, 3 below --fail-under.",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", help="each has its own --help")
    parser.add_argument("--version", action="version", version=__version__)
    if not arguments:
        parser.print_help()
        return BAD_INPUT
    parser.parse_known_args(arguments[:1])
    hint = suggestion(arguments[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
    raise InputError(f"There is no command {arguments[0]!r}.{hint}")
