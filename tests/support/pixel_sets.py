"""What L0 and the patch allow, and their optima on linear models, in NumPy and plain loops.

Nothing here uses the product's code.
"""

import itertools

import numpy as np


def sides(norm, eps):
    """The height and the width of a patch."""
    height, width = map(int, (norm.partition(" ")[2] or "1:1").split(":"))
    return eps, max(eps * width // height, 1)


def is_allowed(example, clean, norm, eps, mask=None, channel_axis=0):
    """Whether one image, with values from 0 to 1, is within the threat of another."""
    example, clean = np.asarray(example), np.asarray(clean)
    differs = example != clean
    if example.min() < 0 or example.max() > 1 or np.isnan(example).any():
        return False
    if mask is not None and (differs & (np.asarray(mask) == 0)).any():
        return False
    pixels = np.argwhere(differs.any(channel_axis) if differs.ndim == 3 else differs)
    if norm == "L0" or len(pixels) == 0:
        return len(pixels) <= eps
    return all(np.ptp(pixels, axis=0) < sides(norm, eps))


def allowed_sets(rows, columns, norm, eps):
    """Every largest set of pixels that may change together."""
    if norm == "L0":
        return itertools.combinations(itertools.product(range(rows), range(columns)), eps)
    height, width = sides(norm, eps)
    return (
        itertools.product(
            range(top, min(top + height, rows)), range(left, min(left + width, columns))
        )
        for top in range(rows)
        for left in range(columns)
    )


def best_gain(slope, image, norm, eps, mask=1):
    """The most that a linear function can gain on a ``[C, H, W]`` image."""
    slope, image = np.asarray(slope, float), np.asarray(image, float)
    gains = (np.where(slope > 0, slope * (1 - image), -slope * image) * np.asarray(mask)).sum(0)
    if norm == "L0" and (eps > 2 or eps > gains.size):  # too many sets to list
        return np.sort(gains.ravel())[-eps:].sum()
    sets = allowed_sets(*gains.shape, norm, eps)
    return max(sum(gains[pixel] for pixel in pixels) for pixels in sets)


def best_margins(model, x, y, norm, eps, mask=1):
    """Each image's highest margin under a model of a Flatten and a Linear."""
    weight, logits = model[1].weight.detach().numpy(), model(x).detach().numpy()
    return np.array(
        [
            max(
                scores[rival]
                - scores[label]
                + best_gain(
                    (weight[rival] - weight[label]).reshape(image.shape), image, norm, eps, mask
                )
                for rival in range(len(weight))
                if rival != label
            )
            for image, label, scores in zip(x.numpy(), y.tolist(), logits, strict=True)
        ]
    )
