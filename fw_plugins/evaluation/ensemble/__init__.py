"""The ensemble: the stages that decide which searches are worth their cost, at one radius."""
