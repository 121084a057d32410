"""The ``fw-plugins`` command."""
