"""Putting our classes into the namespaces of host libraries."""

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.metadata import distributions, entry_points
from importlib.util import find_spec

from fw_plugins.errors import InputError

ENTRY_POINT_GROUP = "fw_plugins.hosts"

Exports = Mapping[str, Sequence[type]]
"""What a host's entry point holds: for each of the host's modules, the classes to put there."""


def install_command(*arguments: str) -> str:
    """Return the command that installs into the running environment, which may lack pip."""
    python = sys.executable
    tool = (
        [python, "-m", "pip", "install"]
        if find_spec("pip")
        else ["uv", "pip", "install", "--python", python]
    )
    # Double quotes, because those are the only ones that every shell knows.
    return " ".join(f'"{w}"' if re.search(r"[ <>\[]", w) else w for w in (*tool, *arguments))


def extra_command(extra: str, *more: str) -> str:
    """Return the command that installs an extra.

    It lists the libraries, since the user may have a wheel of ours and no clone.
    The extras that are installed come along, or pip would break one's pins for another's.
    """
    extras: dict[str, dict[str, str]] = defaultdict(dict)
    for line in (line for own in distributions(name="fw-plugins") for line in own.requires or ()):
        if found := re.fullmatch(r"(([\w.-]+)[^;]*); extra == .(\w+).", line):
            extras[found[3]][found[1]] = found[2]
    wanted = list(extras[extra]) or [f".[{extra}]"]
    for name, libraries in extras.items():
        is_installed = all(list(distributions(name=library)) for library in libraries.values())
        wanted += libraries if is_installed and name not in ("all", "dev") else ()
    return install_command(*dict.fromkeys((*wanted, *more)))


class MissingHostError(ImportError):
    """The libraries of an extra are not installed."""

    def __init__(self, host: str) -> None:
        super().__init__(
            f"The libraries of the extra fw-plugins[{host}] are not installed. Install them: "
            f"{extra_command(host)}",
            name=host,
        )

    def __reduce__(self) -> tuple[type, tuple[str | None]]:
        return type(self), (self.name,)


def require_host(host: str, module: str) -> None:
    """Import one of the host's modules, or say which extra brings it."""
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        raise MissingHostError(host) from error
    except ImportError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{module} cannot be imported ({reason:.160}). Install releases that fit together: "
            f"{extra_command(host)}"
        ) from error


def register(*hosts: str) -> list[str]:
    """Add our classes to the namespaces of host libraries, such as ``torchattacks.ASFW``.

    It can be called again, and never overwrites another package's name.

    Args:
        *hosts: "torchattacks" or "art". With none, every host that is installed.

    Returns:
        The names of the hosts that were served.

    Raises:
        InputError: If a host is unknown.
        ImportError: If a named host is not installed.
    """
    known = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    for host in hosts:
        if host not in known:
            raise InputError(f"Unknown host {host!r}. The hosts are: {', '.join(sorted(known))}.")

    registered = []
    for host in hosts or sorted(known):
        try:
            exports: Exports = known[host].load()
        except MissingHostError:
            if hosts:
                raise
            continue
        for module, classes in exports.items():
            for ours in classes:
                _publish(module, ours)
        registered.append(host)
    return registered


def _publish(module_name: str, ours: type) -> None:
    module, name = import_module(module_name), ours.__name__
    if not hasattr(module, name):
        setattr(module, name, ours)
    elif getattr(module, name) is not ours:
        warnings.warn(
            f"{module_name}.{name} belongs to another package and was left as it is. "
            f"Import ours directly: from {ours.__module__} import {name}",
            stacklevel=3,
        )
