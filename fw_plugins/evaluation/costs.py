"""The account of what each stage of an evaluation cost."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """What one stage cost, and what it achieved.

    Attributes:
        passes: The samples that it sent through the model, forward or backward.
        seconds: The time that it took.
        broken: The samples whose example it found.
    """

    passes: int = 0
    seconds: float = 0.0
    broken: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.passes + other.passes, self.seconds + other.seconds, self.broken + other.broken
        )


def add_costs(accounts: Sequence[dict[str, Cost]]) -> dict[str, Cost]:
    """Return each stage's total cost over several accounts."""
    total: dict[str, Cost] = {}
    for account in accounts:
        for stage, cost in account.items():
            total[stage] = total.get(stage, Cost()) + cost
    return total
