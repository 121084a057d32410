"""Both hosts keep each constructor argument as an attribute of the same name."""

from typing import Any


def arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """The settings in a constructor's ``locals()``, taken before it defines anything else."""
    skipped = ("self", "__class__", "model", "estimator")
    return {name: value for name, value in scope.items() if name not in skipped}
