"""Replaced by dataset.py."""

from fw_plugins.data.dataset import IndexedDataset

Samples = IndexedDataset
