"""The models, data and calls behind the folders in tests/stored, which stay as they are.

No weight is fitted here, since a folder refuses weights that another machine rounded otherwise.
"""

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins

TRAIN = "train --model networks:linear --data digits --n 200 --validation 20 --batch-size 20"
TRAIN += " --eps 0.05 --test-samples 6"
# Release 0.1.0 had another default budget.
TRAIN_FLAGS = {"0.1.0": "--budget adapt-e"} | dict.fromkeys(
    ["0.2.0", "0.3.0", "0.4.0"], "--average 0.5"
)


def digits(model, count):
    samples = fw_plugins.load_data("digits", model, n=count)
    parts = zip(*samples, strict=True)
    return tuple(torch.stack([torch.as_tensor(value) for value in part]) for part in parts)


def multi_label(model, count):
    """The digits' ten scores, read as ten labels of which one is on."""
    x, y = digits(model, count)
    task = fw_plugins.tasks.MultiLabel(1.5)
    return (x, torch.nn.functional.one_hot(y, 10)), {"task": task}


def loans(count):
    """A pipeline, its rows with their labels, and what an applicant may change."""
    number = np.arange(9)
    rows = pd.DataFrame(
        {
            "months": 6 + 3 * number,
            "amount": 500.5 + 700 * (number * 4 % 9),
            "purpose": ["car", "home", "study"] * 3,
            "housing": ["own", "rent", "rent", "own"] * 2 + ["own"],
        }
    )
    words = (OneHotEncoder(), ["purpose", "housing"])
    encoder = make_column_transformer(words, remainder="passthrough").fit(rows)
    scorer = LogisticRegression()
    scorer.classes_, scorer.n_features_in_ = np.array(["bad", "good"]), 7
    scorer.coef_ = np.array([[0.0, 0.5, -0.25, 1.0, -1.0, -0.125, -1 / 1024]])
    scorer.intercept_ = np.array([5.0])
    pipeline = make_pipeline(encoder, scorer)
    constraints = fw_plugins.Constraints(
        frozen=["housing"],
        only_rise=["months"],
        category_changes=1,
        rules=["amount <= 500 * months"],
    )
    settings = {"scale": {"months": 3, "amount": 500}, "constraints": constraints}
    return pipeline, (rows[:count], pipeline.predict(rows[:count])), settings


def fit(model, out, epochs, *, gamma=0.5, training=slice(40), validation=slice(40, 52)):
    """Fine-tune from Python, with validation data and a scheduler."""
    x, y = digits(model, 60)
    optimizer = torch.optim.SGD(model.network.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
    trainer = fw_plugins.AdversarialTrainer(model.network, optimizer, eps=0.05, scheduler=scheduler)
    loader = DataLoader(TensorDataset(x[training], y[training]), 20, shuffle=True)
    held_out = x[validation], y[validation]
    trainer.fit(loader, epochs, validation=held_out, out=out, progress=False)
    return trainer
