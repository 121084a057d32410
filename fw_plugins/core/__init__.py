"""Regions, step rules and the Frank-Wolfe loop. Nothing here knows about classifiers."""
