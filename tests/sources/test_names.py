"""Columns and classes are matched by name, so their order and their spelling change nothing."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import RidgeClassifier
from torch import nn
from torch.utils.data import DataLoader

from fw_plugins import InputError, LoadedModel, evaluate, load_data, load_model
from fw_plugins.data.convert import as_dataset
from fw_plugins.tasks.segmentation import Segmentation

SCALE = {"age": 0.5, "monthly pay": 20.0, "debts": 0.0, "term": 3.0}
COLUMNS = list(SCALE)
CLASS_NAMES = [
    ("no", "yes"),
    ("yes", "no"),
    (2, 1),
    (1, -1),
    ("1", "0"),
    ("10", "9"),
    (True, False),
]


def loans(count=24, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 4)) * [1, 40, 2, 5]
    return pd.DataFrame(x, columns=COLUMNS), (x @ [1, 0.02, -0.5, 0.1] > 0) * 1


@settings(max_examples=8)
@given(
    order=st.permutations(COLUMNS),
    names=st.sampled_from(CLASS_NAMES),
    form=st.sampled_from(["pair", "table", "table for no model"]),
    by_name=st.booleans(),
)
def test_permuted_columns_and_renamed_classes_keep_the_exact_verdicts(order, names, form, by_name):
    x, y = loans()
    reference = RidgeClassifier().fit(x, y)
    network = nn.Linear(4, 1).requires_grad_(False)
    network.weight[:] = torch.from_numpy(reference.coef_)
    network.bias[:] = torch.from_numpy(reference.intercept_)
    reach = 0.5 * np.abs(reference.coef_).ravel() @ list(SCALE.values())
    exact = (2 * y - 1) * reference.decision_function(x) > reach
    assert 0 < exact.sum() < (reference.predict(x) == y).sum()

    labels = np.array(names)[y]
    model = LoadedModel(network, columns=COLUMNS, class_names=names)
    data = x[order], labels
    if form != "pair":
        data = load_data(x[order].assign(label=labels), model if form == "table" else None)
    scale = SCALE if by_name else [SCALE[name] for name in order]
    result = evaluate(model, data, 0.5, scale=scale, effort="quick", progress=False)
    assert result.robust.tolist() == exact.tolist()


@pytest.fixture(scope="module")
def permuted():
    """A table with the columns in reverse, and one more that the model does not take."""
    x, y = loans()
    return as_dataset((x[COLUMNS[::-1]].assign(id=0), y), RidgeClassifier().fit(x, y))


def test_values_per_column_reach_the_models_order(permuted):
    assert permuted.scale({"term": 3}) == (0, 0, 0, 3)
    assert permuted.scale(pd.Series({"term": 3, "age": 1})) == (1, 0, 0, 3)
    assert permuted.scale([4, 3, 2, 1]) == permuted.scale([4, 3, 2, 1, 9]) == (1, 2, 3, 4)
    assert permuted.scale(permuted.scale([4, 3, 2, 1])) == (1, 2, 3, 4)
    assert permuted.scale(np.array([[4, 3, 2, 1]] * 24))[7].tolist() == [1, 2, 3, 4]
    assert permuted.bounds(([4, 3, 2, 1], {"age": 9})) == ((1, 2, 3, 4), (9, *[np.inf] * 3))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ({"terms": 1}, "Did you mean term"),
        ({"term": "3"}, "must be a number"),
        ([1, 2], "has 2 values, but the model takes 4"),
        ("ranges", "range:FILE"),
        ("range:absent.csv", "no table absent.csv"),
    ],
)
def test_a_scale_that_does_not_fit_is_refused(permuted, scale, message):
    with pytest.raises(InputError, match=message):
        permuted.scale(scale)


def test_ranges_come_from_the_training_rows(tmp_path):
    training = pd.DataFrame({"a": [0.0, 10], "b": [5.0, 6], "label": [0, 1]})
    test = pd.DataFrame({"b": [5.0, 9], "a": [1.0, 2], "label": [0, 1]})
    pd.concat([training, pd.DataFrame({"a": [5.0]})]).to_csv(tmp_path / "training.csv")
    both = pd.concat([training.assign(split="train"), test.assign(split="test")])
    model = LoadedModel(nn.Linear(2, 2), columns=load_data(training).columns)
    scales = [
        load_data(test).scale(f"range:{tmp_path / 'training.csv'}"),
        load_data(both).scale("range"),
        load_data(test, like=load_data(training, split="train")).scale("range"),
        load_data(test, model).scale("range"),
    ]
    assert [scale.by_name for scale in scales] == [{"a": 10, "b": 1}] * 4
    assert load_data(test).scale("range").by_name == {"a": 1, "b": 4}


@pytest.mark.parametrize("names", [["ant", "bee", "cat"], [1, 2, 3], [-1, 0, 1], [0, 1, 2]])
def test_further_data_gets_the_training_datas_columns_and_classes(names):
    model = nn.Linear(2, 3)
    table = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6], "label": names})
    training = load_data(table, model, split="train")
    further = load_data(table[["label", "b", "a"]][1:2], model, like=training)
    assert [(x.tolist(), y) for x, y in further] == [([2, 5], 1)]
    with pytest.raises(InputError, match="the column 'b'"):
        load_data(table.drop(columns="b"), model, like=training)


@pytest.mark.parametrize(
    ("labels", "order", "expected"),
    [
        ([0, 1, 2], None, [0, 1, 2]),
        (["0", "1", "2"], None, [0, 1, 2]),
        ([1, 2, 3], None, [0, 1, 2]),
        (["1", "2"], None, [0, 1]),
        ([1, 2], "names", [0, 1]),
        ([1, 2], "numeric", [1, 2]),
        ([1, 2], None, "may be an index, or the name"),
        (["0", "3"], None, "has the class '0'"),
    ],
)
def test_numbers_are_all_names_or_all_indices(labels, order, expected):
    model = LoadedModel(nn.Linear(1, 3), class_names=["1", "2", "3"])
    table = pd.DataFrame({"a": 0.5, "label": labels})
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            load_data(table, model, class_order=order)
    else:
        assert as_dataset(load_data(table, model, class_order=order), model).labels == expected


@pytest.mark.parametrize("header", [",a b,c,label", "id , a b , c , label"])
def test_a_model_finds_the_columns_of_the_file_that_it_was_fitted_on(tmp_path, header):
    (tmp_path / "t.csv").write_text(f"{header}\n0,1.5,2,0\n1,3,4.5,1\n")
    table = pd.read_csv(tmp_path / "t.csv")
    model = RidgeClassifier().fit(table.iloc[:, :-1], table.iloc[:, -1])
    data = load_data(tmp_path / "t.csv", model)
    assert [x.tolist() for x, _ in data] == [[0, 1.5, 2], [1, 3, 4.5]]


def test_categories_are_the_models_own_and_do_not_move(tmp_path):
    from lightgbm import LGBMClassifier

    x = pd.DataFrame({"a b": np.arange(30.0), "kind": pd.Categorical([*"pqr"] * 10)})
    y = (x.kind == "r") * 1
    model = LGBMClassifier(n_estimators=9, min_child_samples=2, verbose=-1, n_jobs=1).fit(x, y)
    x.assign(label=y)[x.kind != "p"][["kind", "label", "a b"]].to_csv(tmp_path / "t.csv")
    data = load_data(tmp_path / "t.csv", model)
    assert data.scale().by_name == {"a b": 1, "kind": 0}
    assert evaluate(model, data, 0, progress=False).clean_accuracy == 1
    with pytest.raises(InputError, match="'kind' holds categories"):
        data.scale({"kind": 1})


def test_a_loader_cannot_hide_columns_in_another_order():
    x, y = loans()
    loader = DataLoader(load_data(x[COLUMNS[::-1]].assign(label=y)), 8)
    with pytest.raises(InputError, match="not in the model's order"):
        as_dataset(loader, RidgeClassifier().fit(x, y))


@pytest.mark.parametrize("y", [torch.rand(6), torch.rand(6, 5), torch.randint(255, (6, 4, 4))])
def test_labels_that_are_no_classes_pass_through(y):
    model = LoadedModel(nn.Flatten(), class_names=[7, 8])
    x = torch.rand(6, 1, 4, 4)
    samples = torch.utils.data.TensorDataset(x, y)
    for data in ((x, y), samples, DataLoader(samples, 5)):
        chunks = as_dataset(data, model, task=Segmentation()).chunks(4)
        assert torch.cat([chunk.y for chunk in chunks]).equal(y)


@settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(order=st.permutations(COLUMNS[::-1]), names=st.sampled_from([("b", "c"), (1, 2), (-1, 1)]))
def test_train_and_its_checkpoint_follow_the_names(command, monkeypatch, order, names):
    """Permuted further data and renamed classes give the same weights, and the same figures."""
    from fw_plugins.cli import train

    monkeypatch.setattr(train, "write_report", lambda *arguments, **options: None)
    Path("net.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 2)")
    flags = ["--model=net.py:build", "--eps=0.05", "--scale=range"]

    def trained(order, names):
        for seed, file in enumerate(["training", "extra", "test"]):
            x, y = loans(seed=seed)
            table = x[order if seed else COLUMNS].assign(label=np.array(names)[y])
            # With one class alone, a table that was numbered by itself would call it class 0.
            (table[y == 1] if file == "extra" else table).to_csv(f"{file}.csv", index=False)
        shutil.rmtree("run", ignore_errors=True)
        files = ["--data=training.csv", "--extra-data=extra.csv", "--test-data=test.csv"]
        code, _, error = command(
            "train", *flags, *files, "--epochs=1", "--validation=0", "--out=run"
        )
        assert code == 0, error
        model = load_model("net.py:build", "run/last.pt")
        data = load_data("test.csv", model)
        result = evaluate(model, data, 0.05, scale="range", effort="quick", progress=False)
        assert data.scale("range") == pytest.approx(np.ptp(loans()[0].to_numpy(), axis=0))
        return model.network.weight.tolist(), result.labels.tolist(), result.robust.tolist()

    assert trained(order, names) == trained(COLUMNS, (0, 1))
