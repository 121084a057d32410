"""Adversarial training with Frank-Wolfe attacks whose length adapts to the model."""
