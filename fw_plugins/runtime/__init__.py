"""Devices, ranks and files: what a long run needs around the algorithms."""
