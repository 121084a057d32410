"""To be deleted."""

from contextlib import nullcontext

reading_once = nullcontext
