"""Each sample's distance to its nearest example: for a curve, or as the smallest perturbation."""
