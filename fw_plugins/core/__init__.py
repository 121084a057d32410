"""Regions, step rules and row operations. Nothing here knows about classifiers."""
