"""Adapters between fw_plugins and host libraries. They translate, and hold no algorithm."""
