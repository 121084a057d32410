"""The command ``fw-plugins demo``, which runs the others on data that needs no download."""

from pathlib import Path

from torch import nn

from fw_plugins.cli import evaluate, train
from fw_plugins.cli.settings import Demo, Evaluate, Train
from fw_plugins.reports.building import HTML, compare_runs
from fw_plugins.training.checkpoints import BEST

EPS = 0.15
MODEL = f"{__name__}:digits_network"


def digits_network() -> nn.Module:
    """Return a small, untrained network for images of 8 x 8 pixels."""
    features = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))


def run(settings: Demo) -> None:
    """Train a plain and a robust model, evaluate both, and print their comparison."""
    evaluations = []
    for name, eps in {"plain": 0.0, "robust": EPS}.items():
        trained, evaluated = Path(settings.out, f"{name}-training"), Path(settings.out, name)
        print(f"\nTraining the {name} model")
        train.run(
            Train(
                model=MODEL,
                data="digits",
                eps=eps,
                epochs=8,
                batch_size=32,
                optimizer="adamw",
                lr=0.005,
                schedule="cosine",
                workers=0,
                test_samples=0,
                out=str(trained),
            )
        )
        print(f"\nEvaluating the {name} model")
        evaluate.run(
            Evaluate(
                model=MODEL,
                weights=str(trained / BEST),
                data="digits",
                eps=(0.05, 0.1, EPS),
                workers=0,
                out=str(evaluated),
            )
        )
        evaluations.append(evaluated)
    table = compare_runs(*evaluations, labels=[folder.name for folder in evaluations])
    print(f"\n{table}\n\nOpen {evaluations[-1] / HTML} in a browser.")
