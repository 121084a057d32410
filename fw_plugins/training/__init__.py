"""Adversarial training with Frank-Wolfe attacks whose length follows the distortion."""
