"""The entry point of the command line, which turns arguments into settings and an exit code.

A command is a dataclass of settings in ``COMMANDS``, and a module of its name with a function
``run``. That module, and with it torch, is imported only when the command runs.
"""

import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from importlib import import_module
from typing import Any

from fw_plugins.cli.settings import (
    CheckAttack,
    Demo,
    Diagnose,
    Evaluate,
    Leaderboard,
    Report,
    Train,
)
from fw_plugins.errors import DivergedError, InputError
from fw_plugins.hosts import MissingHostError
from fw_plugins.settings.reading import Parser, read_settings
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
    """Run a command, and return its exit code. A user's mistake is printed as one line.

    Args:
        arguments: The command and its flags. None takes those of the process.
    """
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
    parser = _parser()
    if not arguments:
        parser.print_help()
        return BAD_INPUT
    parsed = parser.parse_args(arguments, defaults=False)
    name, kind = parsed.command, COMMANDS[parsed.command]
    given = parsed.get(name, {})
    configs = given.get("config", [{}])
    if len(configs) > 1:
        raise InputError("--config is given twice, and only one would count. Merge the files.")
    flags = {field.name: given[field.name] for field in fields(kind) if field.name in given}
    settings = replace(read_settings(kind, configs[0]), **flags)
    passed = import_module(f"fw_plugins.cli.{name.replace('-', '_')}").run(settings)
    return BELOW_THRESHOLD if passed is False else 0


def _parser() -> Parser:
    parser = Parser(
        prog="fw-plugins",
        version=__version__,
        epilog="Exit codes: 0 done, 1 failed, 2 bad input, 3 did not pass.",
    )
    commands = parser.add_subcommands(dest="command", title="commands")
    for name, kind in COMMANDS.items():
        command = Parser(description=kind.__doc__)
        if kind is not Report:
            command.add_argument(
                "--config",
                action="append",
                help="a YAML file with these settings; flags override it",
            )
        command.add_settings(kind)
        commands.add_subcommand(name, command, help=kind.__doc__)
        command.usage = f"fw-plugins {name} {'RUN... ' if kind is Report else ''}[options]"
    return parser
