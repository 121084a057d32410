"""The public names are documented, and the API reference says what their docstrings do."""

import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(Path(__file__).parents[1] / "docs" / "write_reference.py")
PUBLIC = dict(SCRIPT["public"]())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_describes_every_parameter_or_field(name):
    value = PUBLIC[name]
    if (listed := SCRIPT["parameters"](value)) is None:
        listed = dataclasses.fields(value) if dataclasses.is_dataclass(value) else []
    docstring = inspect.cleandoc(value.__doc__)
    described = re.findall(r"^ {4}\**(\w+):", docstring, re.MULTILINE)
    assert [one.name for one in listed if one.name not in described and one.name[0] != "_"] == []
    if inspect.isfunction(value) and inspect.signature(value).return_annotation is not None:
        assert "Returns:" in docstring
