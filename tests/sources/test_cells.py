"""A table's words, flags, whole numbers and empty cells are taken as what they are."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

from fw_plugins import InputError, LoadedModel, load_data
from fw_plugins.data.convert import as_dataset
from fw_plugins.tables.columns import Column, to_frame

TEXT = (
    "rate,age,owns,job,children,label\n"
    + 5
    * """\
0.5,30,True,clerk,1,0
1.25,41,False,cook,,1
2,25,True,,3,0
3,62,False,clerk,0,1
"""
)


@pytest.fixture
def people(tmp_path):
    """A file, its features as pandas reads them, and a model that takes any table."""
    (tmp_path / "people.csv").write_text(TEXT)
    table = pd.read_csv(tmp_path / "people.csv")
    x, y = table.drop(columns="label"), table.label
    return tmp_path / "people.csv", x, DummyClassifier().fit(x, y)


@pytest.mark.parametrize("form", ["file", "frame"])
def test_the_inputs_turn_back_into_the_users_table(people, form):
    path, x, model = people
    if form == "frame":
        x = x.astype({"job": "category"}).assign(day=pd.to_datetime(["2020-01-02"] * 20))
        x = x.astype({"children": "Int64"})
        model.fit(x, [0, 1] * 10)
    data = load_data(path, model) if form == "file" else as_dataset((x, [0, 1] * 10), model)
    inputs = next(data.chunks()).x
    assert inputs.isfinite().all()
    pd.testing.assert_frame_equal(to_frame(data.columns, inputs.numpy()), x)
    assert data.about["columns of any numbers"] == "rate"
    assert data.about["columns of whole numbers"] == "age, children"
    assert data.about["columns of categories"].startswith("owns, job")
    assert data.about["columns with empty cells"] == "job, children"
    assert data.scale("range")[:5] == (2.5, 37, 0, 0, 3)
    assert [Column.from_json(c.to_json()) for c in data.columns[:5]] == list(data.columns[:5])


def test_the_user_can_correct_a_columns_type(people):
    path, _, model = people
    data = load_data(path, model, column_types={"age": "number", "children": "category"})
    assert [column.kind for column in data.columns][1::3] == ["number", "category"]
    assert data.columns[4].categories == {0: 0, 1: 1, 3: 3}
    for types, message in [
        ({"rate": "whole"}, "'0.5' in line 2 .* not whole"),
        ({"job": "number"}, "holds words"),
        ({"age": "integer"}, "one of 'number'"),
        ({"ages": "number"}, "Did you mean age"),
    ]:
        with pytest.raises(InputError, match=message):
            load_data(path, model, column_types=types)


def test_a_few_whole_test_rows_do_not_make_a_column_whole():
    training = load_data(pd.DataFrame({"a": [0.5, 2], "label": [0, 1]}))
    assert (
        load_data(pd.DataFrame({"a": [2.0], "label": 1}), like=training).columns[0].kind == "number"
    )


def test_categories_are_those_that_the_model_was_fitted_on():
    x = pd.DataFrame({"job": ["cook", "clerk", "None"], "zone": [3, 1, 2]})
    encoder = ColumnTransformer([("all", OneHotEncoder(handle_unknown="ignore"), ["job", "zone"])])
    model = make_pipeline(encoder, RidgeClassifier()).fit(x, [0, 1, 0])
    job, zone = as_dataset((pd.DataFrame({"zone": [7], "job": ["vet"]}), [0]), model).columns
    assert (list(job.categories.values()), job.unknown) == (["None", "clerk", "cook"], {3: "vet"})
    assert (list(zone.categories), zone.unknown) == ([1, 2, 3], {7: 7})


def test_a_cell_that_the_model_rejects_is_named():
    x = pd.DataFrame({"job": ["cook", "clerk"], "pay": [1.5, 2]})
    encoder = ColumnTransformer([("job", OneHotEncoder(), ["job"])], remainder="passthrough")
    model = make_pipeline(encoder, RidgeClassifier()).fit(x, [0, 1])
    for column, cells in {"job": ["cook", "vet"], "pay": [1.5, None]}.items():
        with pytest.raises(InputError, match=f"row 1 of the table.* in '{column}'"):
            as_dataset((x.assign(**{column: cells}), [0, 1]), model)


@pytest.mark.parametrize("drop_first", [False, True])
def test_words_reach_a_model_with_one_hot_columns(drop_first):
    table = pd.DataFrame({"job": ["cook", "clerk", "vet", "cook"], "age": [3, 1, 2, 5]})
    dummies = pd.get_dummies(table, drop_first=drop_first)
    model = LoadedModel(nn.Linear(dummies.shape[1], 2), columns=list(dummies))
    data = as_dataset((table, [0, 1, 0, 1]), model)
    assert data.x.tolist() == dummies.astype(float).to_numpy().tolist()
    assert {column.group for column in data.columns[1:]} == {"job"}
    assert data.scale([0, 2])[0] == data.scale({"age": 2})[0] == 2
    with pytest.raises(InputError, match="no column among job_"):
        as_dataset((table.assign(job=["cook", "p", "q", "vet"]), [0, 1, 0, 1]), model)


def test_a_network_is_trained_on_one_hot_words_and_takes_no_others(people):
    table = pd.DataFrame({"job": ["cook", "clerk", "vet"], "age": [3, 1, 2], "label": [0, 1, 0]})
    training = load_data(table, nn.Linear(4, 2), split="train")
    assert [column.name for column in training.columns] == list(pd.get_dummies(table.iloc[:, :2]))
    assert np.array_equal(load_data(table[2:], like=training)[0][0], [2, 0, 0, 1])
    with pytest.raises(InputError, match=r"'cook' in row 0 .* takes only numbers"):
        load_data(table, nn.Linear(4, 2))
    with pytest.raises(InputError, match=r"line 3 .* no empty cell"):
        load_data(people[0], nn.Linear(4, 2), ignore="job")
