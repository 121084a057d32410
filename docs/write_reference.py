"""Writes reference.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path
from types import ModuleType

import fw_plugins

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# API reference

Every public name of `fw_plugins`, as `help()` shows it. `make reference` writes this page from the
docstrings. The classes for the hosts are described with [torchattacks](torchattacks.md) and
[ART](art.md). A task, a budget, a step rule or a callback also has the methods of its base class.
"""
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Warns):\n((?:(?: {4}.*)?\n)*)", re.M)


def public(module=fw_plugins, prefix=""):
    """Yield each public function and class, with its name."""
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from public(value, f"{name}.")
        elif inspect.isclass(value) or inspect.isfunction(value):
            yield prefix + name, value


def parameters(value):
    """Return the parameters that a user passes. Results and errors are not made by users."""
    is_result = inspect.isclass(value) and "Args:" not in (value.__doc__ or "")
    if inspect.isclass(value) and (is_result or issubclass(value, BaseException)):
        return None
    return [one for one in inspect.signature(value).parameters.values() if one.name != "self"]


def call(name, value):
    if (listed := parameters(value)) is None:
        return name
    plain = [one.replace(annotation=one.empty) for one in listed]
    text = re.sub(r"=<[^>]*>", "=...", str(inspect.Signature(plain)))
    return name + text.replace(repr(8 / 255), "8/255")


def as_markdown(docstring):
    def as_list(section):
        body = textwrap.dedent(section[2]).strip()
        if section[1] in ("Returns", "Yields"):
            return f"{section[1]}: {' '.join(body.split())}\n\n"
        items = (" ".join(item.split()).split(": ", 1) for item in re.split(r"\n(?=\S)", body))
        lines = "".join(f"- `{name}`: {text}\n" for name, text in items)
        return f"{section[1].replace('Args', 'Parameters')}:\n\n{lines}\n"

    return SECTION.sub(as_list, inspect.cleandoc(docstring) + "\n").replace("``", "`").strip()


def members(kind):
    """Yield the documented methods and properties of a class, but not those of a public base."""
    bases = [value for _, value in public() if value in kind.__mro__[1:]]
    for name in sorted(dir(kind)):
        value = inspect.getattr_static(kind, name)
        if any(inspect.getattr_static(base, name, None) is value for base in bases):
            continue
        function = getattr(value, "fget", None) or getattr(value, "func", value)
        is_ours = str(getattr(function, "__module__", "")).startswith("fw_plugins")
        is_public = name == "__call__" or not name.startswith("_")
        if is_ours and is_public and inspect.isfunction(function) and function.__doc__:
            is_property = isinstance(value, property | cached_property)
            yield name if is_property else call(name, function), function.__doc__


def reference():
    """Return the page."""
    parts = [INTRODUCTION]
    for name, value in public():
        parts.append(f"## {name}\n")
        if parameters(value) is not None:
            parts.append(f"`{call(name, value)}`\n")
        parts.append(as_markdown(value.__doc__) + "\n")
        for title, docstring in members(value) if inspect.isclass(value) else ():
            parts.append(f"**`{title}`**: {as_markdown(docstring)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
