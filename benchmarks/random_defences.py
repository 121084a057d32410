"""Random and purifying defences beside PGD with 200 steps of 20 draws, and the intervals' coverage.

The mean accuracies are measured here, on fresh draws of the returned examples.
"""

import argparse
import random
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import conv2d, cross_entropy, interpolate, mse_loss, pad, silu

import fw_plugins
from reference import Case, header, row, zoo

PGD_STEPS, PGD_DRAWS = 200, 20
# The stages that judge. All others count as the search.
VERDICTS = "clean", "judgement"


def resized(x):
    """One draw serves the whole batch."""
    side = random.randint(24, 31)
    left, top = random.randint(0, 32 - side), random.randint(0, 32 - side)
    margins = left, 32 - side - left, top, 32 - side - top
    return pad(interpolate(x, side, mode="bilinear"), margins, value=0.5)


def noisy(x, size=0.25):
    return x + size * torch.randn_like(x)


def blurred(x):
    """Three rounds of noise, each followed by a binomial filter."""
    taps = torch.tensor([0.25, 0.5, 0.25])
    kernel = taps.outer(taps).expand(3, 1, 3, 3)
    for size in 0.3, 0.2, 0.1:
        x = noisy(x, size)
        smooth = conv2d(pad(x, [1] * 4, mode="replicate"), kernel, groups=3)
        x = x.lerp(smooth, 0.7).clamp(0, 1)
    return x


DEFENCES = {
    "resizing": lambda network: lambda x: network(resized(x)),
    "noise": lambda network: lambda x: network(noisy(x)),
    "noise and blur": lambda network: lambda x: network(blurred(x)),
    "resizing, logits x 100": lambda network: lambda x: 100 * network(resized(x)),
}


class Diffusion(nn.Module):
    """A denoising diffusion model for MNIST. Calling it purifies, as DiffPure does."""

    def __init__(self, width=24, levels=(1.0, 0.6, 0.3, 0.0)):
        super().__init__()
        self.levels = levels
        self.down = nn.Conv2d(2, width, 4, 2, 1)
        self.middle = nn.Sequential(
            *(nn.Conv2d(width, width, 4, 2, 1), nn.SiLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.SiLU()),
            *(nn.Conv2d(width, 4 * width, 1), nn.PixelShuffle(2)),
        )
        self.up = nn.ConvTranspose2d(width, 1, 4, 2, 1)

    def denoise(self, x, level):
        """The expected clean image, given noise of that standard deviation."""
        features = silu(self.down(torch.cat([x / (1 + level**2) ** 0.5, level + 0 * x], 1)))
        return self.up(silu(features + self.middle(features))).sigmoid()

    def forward(self, x):
        x = noisy(x, self.levels[0])
        for level, lower in pairwise(self.levels):
            kept = (lower / level) ** 2
            x = noisy(self.denoise(x, level).lerp(x, kept), lower * (1 - kept) ** 0.5)
        return x

    def fit(self, images, steps=5000):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        for _ in range(steps):
            x, level = images[torch.randint(len(images), (64,))], 1.2 * torch.rand(64, 1, 1, 1)
            optimizer.zero_grad()
            mse_loss(self.denoise(noisy(x, level), level), x).backward()
            optimizer.step()
            schedule.step()
        return self.eval().requires_grad_(False)


def pgd(model, x, y, eps):
    point = x
    for _ in range(PGD_STEPS):
        point = point.detach().requires_grad_()
        losses = (cross_entropy(model(point), y) for _ in range(PGD_DRAWS))
        gradient = sum(torch.autograd.grad(loss, point)[0] for loss in losses)
        point = (point + eps / 8 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()


@torch.no_grad()
def mean_accuracy(model, x, y, draws=500):
    seed(1)  # all attacks meet the same draws, so that their difference has little noise
    return sum(float((model(x).argmax(1) == y).float().mean()) for _ in range(draws)) / draws


def seed(value):
    torch.manual_seed(value)
    random.seed(value)


def compare(name, model, x, y, eps):
    seed(0)
    counted = zoo().Counted(model)
    result = fw_plugins.evaluate(counted, (x, y), eps, progress=False)
    examples = x, pgd(model, x, y, eps), result.adversarial
    shares = [mean_accuracy(model, one, y) for one in examples]
    shares.append(result.metrics["attacked_mean_accuracy"])
    searches = [cost for stage, cost in result.stages.items() if stage not in VERDICTS]
    costs = counted.backwards, sum(cost.passes for cost in searches), counted.passes
    row(name, len(x), *(f"{share:.1%}" for share in shares), *(cost // len(x) for cost in costs))


def comparison_header():
    print(f"\nCosts are per image. PGD takes {PGD_STEPS * PGD_DRAWS:,} gradients, of two passes.")
    accuracies = "Clean", "PGD", "Ours", "Ours, as reported"
    header("Defence", "Images", *accuracies, "Gradients", "Search's passes", "All passes")


def defences(args):
    case = Case.load("cifar_cnn", args.images)
    comparison_header()
    for name, defend in DEFENCES.items():
        compare(name, defend(case.model), case.x, case.y, case.eps)


def diffusion(args):
    seed(0)
    # The purifier learns from the last 9,000 test images, and the first ones are attacked.
    purifier = Diffusion().fit(zoo().load_data("mnist", start=1000)[0])
    network, card = zoo().load_model("mnist_cnn_a")
    x, y = zoo().load_data("mnist", min(args.images, 1000))
    comparison_header()
    compare("diffusion", nn.Sequential(purifier, network), x, y, card["eps"])


def coverage(args, features=16, eps=0.05, noise=0.15):
    """Each seed draws new samples. The truth is that of their population, in closed form."""
    seed(0)
    weight = torch.randn(features)

    def model(x):
        score = (noisy(x, noise) - 0.5) @ weight
        return torch.stack([-score, score], 1)

    def sample(count):
        x = 0.1 + 0.8 * torch.rand(count, features)
        return x, ((x - 0.5) @ weight > 0).long()

    lead = ((sample(1_000_000)[0] - 0.5) @ weight).abs() - eps * weight.norm(1)
    right = torch.special.ndtr(lead / (noise * weight.norm()))
    truths = {
        "robust_accuracy": (right > 0.5).float().mean(),
        "attacked_mean_accuracy": right.mean(),
        "right_in_10_draws": (right**10).mean(),
    }
    found = []
    for number in range(args.seeds):
        seed(1 + number)
        result = fw_plugins.evaluate(model, sample(args.images), eps, seed=number, progress=False)
        found.append({"robust_accuracy": result.robust_interval, **result.metric_intervals})
    header("Figure", "Samples", "Truth", "Mean width", f"Covered in {args.seeds} seeds")
    for name, truth in truths.items():
        low, high = torch.tensor([intervals[name] for intervals in found]).T
        covered = int(((low <= truth) & (truth <= high)).sum())
        row(name, args.images, f"{truth:.1%}", f"{(high - low).mean():.1%}", covered)


def main():
    parts = {part.__name__: part for part in (defences, coverage, diffusion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=100, help="for the coverage")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
