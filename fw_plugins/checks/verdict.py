"""What a diagnosis holds, and the verdict that follows from it."""

from dataclasses import dataclass

from torch import Tensor

from fw_plugins.evaluation.result.words import radius_text
from fw_plugins.tasks.classification import near_chance

# Shares of the samples that the white-box attacks left unbroken. A search without gradients beats
# a sound gradient only by luck, and a gradient is zero only where something hides it.
MASKED_SHARE, SUSPECT_SHARE = 0.25, 0.05
# As a share of the gradient's own gain. On a few dozen features, Square all but solves the problem,
# and so ends a hair ahead of a sound gradient about as often as behind it.
CLEAR_LEAD = 0.1


@dataclass(frozen=True)
class Surface:
    """Cross-entropy on a grid around one sample."""

    sample: int
    offsets: Tensor
    """In multiples of eps, the same on both axes."""
    loss: Tensor
    """Rows follow the attack's direction, and columns a random one at right angles to it."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of ``diagnose``. Print it for the measurements and the verdict.

    A margin is the best wrong class's lead in logits, and is negative where the model holds.

    Attributes:
        norm: The threat's norm.
        eps: Its radius.
        classes: The number of the model's classes.
        labels: Each sample's label.
        prediction: The model's class for each clean sample.
        queries: The budget of the black-box attack, for each sample.
        returns_probabilities: The model ends in a softmax or a sigmoid.
        accuracy: The accuracy under each attack.
        distortion: How steady the gradient's signs were. This and the next four have a row for
            each correctly classified sample.
        no_gradient: The gradient was absent, zero or not finite.
        clean_margin: The margin at the clean input.
        white_box_margin: The best margin of the gradient attacks.
        square_margin: The best margin of Square, which uses no gradient.
        surfaces: The loss around a few samples, for the pictures.
    """

    norm: str
    eps: float
    classes: int
    labels: Tensor
    prediction: Tensor
    queries: int
    returns_probabilities: bool
    accuracy: dict[str, float]
    distortion: Tensor
    no_gradient: Tensor
    clean_margin: Tensor
    white_box_margin: Tensor
    square_margin: Tensor
    surfaces: list[Surface]

    @property
    def square_won(self) -> Tensor:
        """Flags for the samples unbroken by the gradient, where Square got clearly closer."""
        gain = self.white_box_margin - self.clean_margin
        is_closer = self.square_margin > self.white_box_margin + CLEAR_LEAD * gain
        return is_closer & (self.white_box_margin <= 0)

    @property
    def square_wins(self) -> float:
        """The share of the samples unbroken by the gradient attacks on which Square won."""
        return self._share_of_held(self.square_won)

    @property
    def no_gradient_share(self) -> float:
        """The share of those samples that had no usable gradient."""
        return self._share_of_held(self.no_gradient)

    def _share_of_held(self, flags: Tensor) -> float:
        held = self.white_box_margin <= 0
        # Among a handful of survivors, one lucky query must not read as a large share.
        return int((flags & held).sum()) / max(int(held.sum()), min(len(held), 20), 1)

    @property
    def masked(self) -> bool:
        """Whether gradient attacks overstate the model's robustness."""
        return max(self.square_wins, self.no_gradient_share) >= MASKED_SHARE

    @property
    def verdict(self) -> str:
        """The conclusion and its evidence, in a few sentences."""
        if guessing := near_chance(self.labels, self.prediction, self.classes):
            return f"No verdict. {guessing[0]}"
        evidence = (
            f"Of the samples that gradient attacks left unbroken, Square, which uses no gradient, "
            f"did clearly better on {self.square_wins:.0%}, and the gradient was zero or "
            f"unusable on {self.no_gradient_share:.0%}."
        )
        if self.masked:
            return (
                f"The gradients are masked. {evidence} Gradient attacks such as PGD overstate this "
                "model's robustness. Run fw-plugins evaluate, which does not rely on them alone."
            )
        if max(self.square_wins, self.no_gradient_share) >= SUSPECT_SHARE:
            return (
                f"There are mild signs of gradient masking. {evidence} A short gradient attack may "
                "overstate robustness a little. Run fw-plugins evaluate for the figure."
            )
        if self.returns_probabilities:
            return (
                "The model returns probabilities, which mask gradients where they saturate. Our "
                "attacks look behind them and found no other masking, but PGD and APGD from other "
                "libraries may overstate robustness. Have the model return its logits."
            )
        if (self.white_box_margin > 0).all():
            return "No sign of gradient masking: gradient attacks broke every sample."
        return f"No sign of gradient masking. {evidence}"

    def __repr__(self) -> str:
        lines = [f"{len(self.labels):,} samples, {self.norm} {radius_text(self.eps)}"]
        lines += [f"{attack:<32}{share:8.1%}" for attack, share in self.accuracy.items()]
        lines.append(f"{'mean FW(20) distortion':<32}{float(self.distortion.mean()):8.3f}")
        return "\n".join([*lines, "", self.verdict])
