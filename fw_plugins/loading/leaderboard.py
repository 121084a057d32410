"""RobustBench's leaderboards: their radii, their images, and the JSON of an entry."""

from typing import Any

RADII = {
    ("cifar10", "Linf"): 8 / 255,
    ("cifar10", "L2"): 0.5,
    ("cifar100", "Linf"): 8 / 255,
    ("imagenet", "Linf"): 4 / 255,
}
IMAGES = {"cifar10": 10_000, "cifar100": 10_000, "imagenet": 5_000}
# What only the model's authors know.
OPEN_FIELDS = ("link", "name", "authors", "additional_data", "venue", "architecture")


def entry_of(
    data: str, norm: str, count: int, *, clean: int, autoattack: int, all_attacks: int
) -> dict[str, Any]:
    """From the numbers of images that are right. ``external`` is the lowest figure known."""

    def percent(right: int) -> str:
        return str(round(right / count * 100, 2))

    notes = []
    if count != IMAGES[data]:
        notes.append(f"On only the first {count:,} of the {IMAGES[data]:,} standard images.")
    if all_attacks < autoattack:
        notes.append(f"With the attacks of fw-plugins added, {percent(all_attacks)}% are robust.")
    return {
        "dataset": data,
        "eps": RADII[data, norm],
        "clean_acc": percent(clean),
        "autoattack_acc": percent(autoattack),
        "external": percent(all_attacks),
        "reported": percent(all_attacks),
        "footnote": " ".join(notes) or None,
    }
