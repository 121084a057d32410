"""Progress within a chunk, for models so slow that redoing a whole chunk would hurt.

The stages choose their next piece of work from the samples' margins alone. So after a kill they
run again from the top, and each finished piece only hands back the margins that it left.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fw_plugins import __version__
from fw_plugins.errors import InputError
from fw_plugins.runs import states

SECONDS_BETWEEN_SAVES = 60.0

Record = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self, batch_size: int, padded_sizes: list[int]) -> None:
        """Other batches or another release cut the work differently, and so start afresh."""
        self._cut, stored = [batch_size, padded_sizes, __version__], {}
        with suppress(InputError):  # absent or damaged
            stored = states.load(self.path)
        fits = stored.get("cut") == self._cut
        self._pieces: list[Record] = stored["pieces"] if fits else []
        self._findings: dict[int, Record] = stored["findings"] if fits else {}
        self._replayed, self._saved_at = 0, time.monotonic()

    def replay(self) -> tuple[Record, Record | None] | None:
        """The next finished piece. A radius's last one comes with all that had been found."""
        if self._replayed == len(self._pieces):
            return None
        self._replayed += 1
        return self._pieces[self._replayed - 1], self._findings.get(self._replayed)

    def add(self, piece: Record, findings: Record, *, continues: bool) -> None:
        """``continues`` says that the piece before belonged to the same radius."""
        if continues:
            self._findings.pop(len(self._pieces), None)
        self._pieces.append(piece)
        self._replayed = len(self._pieces)
        self._findings[self._replayed] = findings
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            state = {"cut": self._cut, "pieces": self._pieces, "findings": self._findings}
            states.save(self.path, state)
            self._saved_at = time.monotonic()
