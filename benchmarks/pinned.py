"""Record what this code finds, to the bit, or compare it with the record of another commit.

A change that should alter no result is run once before it and once after it, on the same machine:

    python benchmarks/pinned.py before.json
    python benchmarks/pinned.py after.json --against before.json
"""

import argparse
import hashlib
import json
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins
from fw_plugins import budgets, tasks
from reference import DEEP, MODELS, SHARED, Case, header, row, timed, zoo

MORE_MODELS = ("deep_exits", "deep_trades", "deep_kwta")
PER_SAMPLE = (
    *("labels", "prediction", "unbroken_radii", "adversarial", "adversarial_prediction"),
    *("margin", "distance", "proved", "counted", "worst_prediction"),
)


def digest(*tensors):
    flat = (tensor.detach().contiguous().flatten().view(torch.uint8) for tensor in tensors)
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in flat)).hexdigest()[:16]


def evaluated(model, data, eps, **settings):
    result = fw_plugins.evaluate(model, data, eps, progress=False, **settings)
    return {
        "figure": f"{int(result.robust.sum())} unbroken, {result.passes:,} passes",
        **{name: digest(getattr(result, name)) for name in PER_SAMPLE},
        "broken_by": result.broken_by,
        "stages": {name: (cost.passes, cost.broken) for name, cost in result.stages.items()},
        "words": [result.headline, result.certainty, *result.remarks, *result.findings],
        "figures": repr([result.curve, result.intervals, result.baselines, result.could_fall]),
        "more": repr([result.metrics, result.per_class, result.table(), result.variant]),
    }


def distances(model, data, **settings):
    result = fw_plugins.smallest_perturbation(model, data, progress=False, **settings)
    return {
        "figure": f"median {float(result.distance.median()):.5f}, {result.passes:,} passes",
        "examples": digest(result.distance, result.adversarial),
        "words": [*result.broken_by, *result.findings],
    }


def of_zoo(name, count=None, eps=None, **settings):
    case = Case.load(name, count)
    return evaluated(
        case.model, (case.x, case.y), eps or case.eps, **{"norm": case.norm} | settings
    )


def distances_of_zoo(name, count, **settings):
    case = Case.load(name, count)
    return distances(case.model, (case.x, case.y), **settings)


def from_card(name, count):
    model, card = zoo().load_model(name)
    task = tasks.Segmentation(ignore_index=255) if name == "camvid_unet" else None
    return evaluated(model, zoo().load_data(card["dataset"], count), card["eps"], task=task)


def digits(count=None):
    data = load_digits()
    x = torch.tensor(data.images, dtype=torch.float32)[:count, None] / 16
    return x, torch.tensor(data.target)[:count]


def network(outputs=10):
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(288, outputs))


def of_task(task, labels_of, eps=0.03):
    model, (x, _) = network(3).eval(), digits(40)
    return evaluated(model, (x, labels_of(model(x).detach())), eps, task=task)


def of_wrapped(wrap, count=20, **settings):
    case = Case.load("cifar_cnn", count)
    return evaluated(partial(wrap, case.model), (case.x, case.y), case.eps, **settings)


def of_table(estimator):
    table = pd.read_csv(SHARED / "data" / "german_credit.csv")
    x, y = table.drop(columns="risk"), table.risk
    words = [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]
    encoder = make_column_transformer((OneHotEncoder(), words), remainder=StandardScaler())
    model = make_pipeline(encoder, estimator).fit(x[300:], y[300:])
    limits = fw_plugins.Constraints(category_changes=1, rules=["amount <= 500 * months"])
    scale = {"months": 3, "amount": 200}
    return evaluated(model, (x[:40], y[:40]), 1.0, scale=scale, constraints=limits)


def trained(outputs=10, labels_of=lambda x, y: y, **settings):
    x, y = digits()
    model, y = network(outputs), labels_of(x, y)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, **{"eps": 0.1} | settings)
    loader = DataLoader(TensorDataset(x[100:], y[100:]), 64, shuffle=True)
    history = trainer.fit(loader, 3, validation=(x[:30], y[:30]), progress=False)
    timeless = [{k: v for k, v in vars(one).items() if "seconds" not in k} for one in history]
    return {"figure": f"weights {digest(*model.state_dict().values())}", "history": timeless}


def cases():
    yield from ((f"zoo {name}", partial(of_zoo, name)) for name in (*MODELS, *DEEP, *MORE_MODELS))
    yield "zoo mnist_cnn_a", partial(from_card, "mnist_cnn_a", 100)
    yield "zoo camvid_unet", partial(from_card, "camvid_unet", 8)
    small = partial(of_zoo, "cifar_cnn", 40)
    yield "curve", partial(small, [1 / 255, 2 / 255, 4 / 255, 8 / 255], baselines=True)
    yield "auto", partial(small, "auto")
    yield "union", partial(small, {"Linf": 2 / 255, "L2": 0.3})
    yield "chunks", partial(small, chunk_size=16, batch_size=32, effort="quick", levels=256)
    yield "targets", partial(small, targets=3)
    yield "top_k", partial(small, top_k=2)
    yield "reject", partial(small, reject=9)
    yield "members", partial(small, members=[fw_plugins.ASFW(eps=4 / 255, steps=5)])
    yield "L1", partial(small, 8.0, norm="L1")
    yield "L0", partial(of_zoo, "cifar_cnn", 10, 2, norm="L0", baselines=True)
    yield "patch", partial(of_zoo, "cifar_cnn", 10, 2, norm="patch")
    yield "autoattack", partial(of_zoo, "cifar_cnn", 12, [2 / 255, 4 / 255], autoattack=10)
    yield "reference", partial(of_zoo, "cifar_cnn", 12, 4 / 255, effort="reference")
    yield "rough", partial(of_zoo, "mnist_fast", 30)
    yield "masked curve", partial(of_zoo, "cifar_masked", 12, [2 / 255, 4 / 255])
    yield "noisy", partial(of_wrapped, lambda net, x: net(x + 0.02 * torch.randn_like(x)), 8)
    yield "numpy", partial(of_wrapped, lambda net, x: net(x).detach().numpy(), 8, effort="quick")
    yield "distances Linf", partial(distances_of_zoo, "cifar_cnn", 16)
    yield "distances L2", partial(distances_of_zoo, "cifar_masked", 4, norm="L2", effort="quick")
    yield "distances L0", partial(distances_of_zoo, "cifar_cnn", 8, norm="L0", effort="quick")
    yield "labels", partial(of_task, tasks.MultiLabel(), lambda output: (output > 0).long())
    yield "values", partial(of_task, tasks.Regression(0.03), lambda output: output + 0.01)
    yield "embeddings", partial(of_task, tasks.Similarity(0.97), lambda output: output)
    margin = tasks.Margin(lambda output, y: (output.sum(1) - y).abs() - 0.06)
    yield "margins", partial(of_task, margin, lambda output: output.sum(1))
    yield "table linear", partial(of_table, LogisticRegression())
    yield "table trees", partial(of_table, RandomForestClassifier(8, max_depth=3, random_state=0))
    yield "table network", partial(of_table, MLPClassifier(16, max_iter=50, random_state=0))
    yield "training auto", trained
    yield "training warm", partial(trained, budget=budgets.Auto(warm_start=True))
    yield "training adapt-e", partial(trained, budget="adapt-e", augment="crop", average=0.9)
    yield "training trades", partial(trained, objective="trades", weight_perturbation=0.005)
    yield "training L2", partial(trained, norm="L2", eps=0.5, accumulate=2, max_grad_norm=1.0)
    yield "training L0", partial(trained, norm="L0", eps=2, budget=budgets.Fixed(3))
    parity = partial(trained, 2, lambda x, y: torch.stack([y % 2, y // 5], 1))
    yield "training labels", partial(parity, task=tasks.MultiLabel(), precision="bf16")
    yield "training embeddings", partial(trained, task=tasks.Similarity(0.9))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("record", type=Path, help="the file to write")
    parser.add_argument("--against", type=Path, help="an earlier record")
    parser.add_argument("--only", nargs="+", default=[""], help="how the cases' names begin")
    parser.add_argument("--without-zoo", action="store_true", help="leave out the slow cases")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    earlier = json.loads(args.against.read_text()) if args.against else {}
    record, changes = {}, 0
    header("Case", "Result", "Seconds", "Differs in")
    for name, run in cases():
        if name.startswith(tuple(args.only)) and not (args.without_zoo and name.startswith("zoo")):
            torch.manual_seed(0)
            found, seconds = timed(run)
            record[name] = found = json.loads(json.dumps(found))
            changed = [key for key in found if earlier and found[key] != earlier[name][key]]
            changes += bool(changed)
            row(name, found["figure"], f"{seconds:.1f}", ", ".join(changed))
            args.record.write_text(json.dumps(record, indent=1))
    raise SystemExit(changes > 0)


if __name__ == "__main__":
    main()
