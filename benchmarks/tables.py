"""German credit under constraints: our counts and queries against brute force, and training."""

import argparse
import time
from itertools import product

import numpy as np
import pandas as pd
import torch
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fw_plugins
from reference import SHARED, header, row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=["logistic", "boosted", "network", "torch"])
parser.add_argument("--rows", type=int, default=100)
args = parser.parse_args()

table = pd.read_csv(SHARED / "data" / "german_credit.csv")
x, y = table.drop(columns="risk"), table.risk
words = [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]
numbers = [name for name in x if name not in words]
train, test = slice(300, None), slice(args.rows)
SCALE = {"months": 3, "amount": 200, "credits": 1}
FROZEN = ["checking", "history", "status", "foreign"]
CONSTRAINTS = fw_plugins.Constraints(
    frozen=FROZEN, only_rise=["credits"], category_changes=1, rules=["amount <= 500 * months"]
)
THREAT = {"eps": 1.0, "scale": SCALE, "constraints": CONSTRAINTS}


def brute_force(predict, encode):
    """Return which rows keep their label everywhere, and the number of allowed rows for each.

    The models' encoding is affine in the quantities, so only the changes of category are encoded.
    """
    robust, sizes = [], []
    steps = np.array(list(product(range(-3, 4), range(-200, 201), range(2))))
    moved = pd.concat([x[:1]] * 4).reset_index(drop=True)
    moved[list(SCALE)] += np.eye(4, 3, -1, dtype=int)
    shifts = steps @ (encode(moved)[1:] - encode(moved)[0])
    for number in range(args.rows):
        clean = x[number : number + 1]
        free = [(name, v) for name in words if name not in FROZEN for v in x[name].unique()]
        rows = pd.concat([clean.assign(**{name: v}) for name, v in free]).drop_duplicates()
        excess = clean.amount.item() - 500 * clean.months.item()
        allowed = shifts[excess + steps[:, 1] - 500 * steps[:, 0] <= max(excess, 0)]
        robust.append(all((predict(one + allowed) == y[number]).all() for one in encode(rows)))
        sizes.append(len(rows) * len(allowed))
    return np.array(robust), int(np.mean(sizes))


def report(name, model, data, predict, encode):
    began = time.process_time()
    result = fw_plugins.evaluate(model, data, **THREAT, progress=False)
    seconds = time.process_time() - began
    robust, size = brute_force(predict, encode)
    counts = (int(flags.sum()) for flags in (result.correct, robust, result.robust, result.proved))
    row(name, *counts, size, result.passes // len(result), f"{seconds:.0f}")
    return result


class Standardised(torch.nn.Sequential):
    def __init__(self, rows):
        super().__init__(
            torch.nn.Linear(rows.shape[1], 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)
        )
        self.mean, self.std = rows.mean(0), rows.std(0).clamp_min(1)

    def forward(self, rows):
        return super().forward((rows - self.mean) / self.std)


def torch_networks():
    def encode(rows):
        return pd.get_dummies(rows).reindex(columns=dummies.columns, fill_value=0).to_numpy(float)

    dummies, labels = pd.get_dummies(x), (y == "good").astype(int)
    data = fw_plugins.load_data(dummies.assign(label=labels))
    inputs, targets = torch.tensor(encode(x)).float()[train], torch.tensor(labels.values)[train]
    constraints = data.constraints(CONSTRAINTS)
    for name, settings in {
        "torch, plain training": {"eps": 0.0},
        "torch, constrained training": {"eps": 1.0, "constraints": constraints},
    }.items():
        torch.manual_seed(0)
        model = Standardised(inputs)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        trainer = fw_plugins.AdversarialTrainer(
            model, optimizer, bounds=None, scale=data.scale(SCALE), **settings
        )
        for _, rows in product(range(15), torch.randperm(len(inputs)).split(50)):
            trainer.step(inputs[rows], targets[rows])

        def predict(rows, model=model):
            return np.array(["bad", "good"])[model(torch.tensor(rows).float()).argmax(1)]

        report(name, model, (dummies[test], labels[test]), predict, encode)


CLASSIFIERS = {
    "logistic": LogisticRegression(max_iter=1000),
    "boosted": LGBMClassifier(n_estimators=30, num_leaves=8, verbose=-1, n_jobs=1),
    "network": MLPClassifier(16, alpha=1, max_iter=1000, random_state=0),
}
columns = "Right", "Brute force leaves", "We leave", "Proved", "Allowed rows", "Our passes"
header("Model", *columns, "CPU seconds")
for name in args.models:
    if name == "torch":
        torch_networks()
        continue
    encoder = make_column_transformer(
        (OneHotEncoder(), words), (StandardScaler(), numbers), sparse_threshold=0
    )
    model = make_pipeline(encoder, CLASSIFIERS[name]).fit(x[train], y[train])
    report(name, model, (x[test], y[test]), model[-1].predict, encoder.transform)
