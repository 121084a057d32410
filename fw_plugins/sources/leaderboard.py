"""The conventions of RobustBench's leaderboards (Croce et al., 2021): radii, crops and entries."""

from dataclasses import dataclass
from typing import Any

from torchvision.transforms import CenterCrop, Compose, InterpolationMode, Resize, ToTensor

from fw_plugins.settings.values import number

# As the published entries write them.
RADII = {
    ("cifar10", "Linf"): "8/255",
    ("cifar10", "L2"): "0.5",
    ("cifar100", "Linf"): "8/255",
    ("imagenet", "Linf"): "4/255",
}
IMAGES = {"cifar10": 10_000, "cifar100": 10_000, "imagenet": 5_000}
# The ways to prepare ImageNet's images that RobustBench has a name for, with the side they give.
PREPROCESSINGS = {
    "Res256Crop224": (Compose([Resize(256), CenterCrop(224), ToTensor()]), 224),
    "BicubicRes256Crop224": (
        Compose([Resize(256, InterpolationMode.BICUBIC), CenterCrop(224), ToTensor()]),
        224,
    ),
    "Res224": (Compose([Resize([224, 224]), ToTensor()]), 224),
    "Crop288": (Compose([CenterCrop(288), ToTensor()]), 288),
}
# What only the model's authors know, with the values that a new entry starts with.
OPEN_FIELDS = {
    "link": None,
    "name": None,
    "authors": None,
    "additional_data": None,
    "number_forward_passes": 1,
    "venue": None,
    "architecture": None,
}
# AutoAttack's figure is marked as unreliable if other attacks break a greater share of the images.
RELIABLE_WITHIN = 0.01


@dataclass(frozen=True)
class Board:
    """One leaderboard.

    Attributes:
        data: The name of its data set.
        norm: The name of its norm.
    """

    data: str
    norm: str

    @property
    def exists(self) -> bool:
        """Whether RobustBench has this leaderboard."""
        return (self.data, self.norm) in RADII

    @property
    def eps(self) -> float:
        """The leaderboard's radius."""
        return number(RADII[self.data, self.norm])

    def entry(self, count: int, *, clean: int, autoattack: int, all_attacks: int) -> dict[str, Any]:
        """Return the measured fields of an entry, in the form of the published ones.

        Args:
            count: The number of images.
            clean: How many of them the model gets right.
            autoattack: How many stay right under AutoAttack.
            all_attacks: How many stay right under AutoAttack and our attacks together.
        """

        def percent(right: int) -> str:
            return f"{100 * right / count:.2f}"

        notes = []
        if count != IMAGES[self.data]:
            notes.append(
                f"On only the first {count:,} of the {IMAGES[self.data]:,} standard images."
            )
        if all_attacks < autoattack:
            notes.append(
                f"With the attacks of fw-plugins added, {percent(all_attacks)}% are robust."
            )
        return {
            "dataset": self.data,
            "eps": RADII[self.data, self.norm],
            "clean_acc": percent(clean),
            "reported": percent(all_attacks),
            "autoattack_acc": percent(autoattack),
            "external": percent(all_attacks),
            "unreliable": autoattack - all_attacks > RELIABLE_WITHIN * count,
            "footnote": " ".join(notes) or None,
        }
