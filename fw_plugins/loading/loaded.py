"""Moved to models/loaded.py and loading/sources.py."""

from fw_plugins.loading.sources import ModelRequest
from fw_plugins.models.loaded import LoadedModel, Normalize

__all__ = ["LoadedModel", "ModelRequest", "Normalize"]
