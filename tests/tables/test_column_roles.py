"""What a column is comes from its type, the model or the user, and never from a few rows."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import fw_plugins
from fw_plugins import Constraints, InputError, tasks

ONE_CATEGORY = {"eps": 1, "scale": {"x": 0.01}, "constraints": Constraints(category_changes=1)}


def evaluate(model, rows, **settings):
    data = rows, model.predict(rows)
    return fw_plugins.evaluate(model, data, effort="quick", progress=False, **settings)


@pytest.fixture
def table():
    """The label is whether the zone is 2, and a flag makes sure that some category may change."""
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=300), "zone": random.integers(0, 4, 300)}
    return pd.DataFrame(columns | {"owner": random.random(300) < 0.5})


@pytest.fixture
def doses():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=200), "dose": random.random(200).round(1)})
    return DecisionTreeClassifier().fit(table, table.dose > 0.2), table[table.dose == 0]


def test_round_floats_move_freely(doses):
    model, rows = doses
    assert evaluate(model, rows, eps=0.5).robust_accuracy == 0


def test_zeros_that_a_spreadsheet_wrote_without_a_point_move_freely(doses, tmp_path):
    model, _ = doses
    (tmp_path / "rows.csv").write_text("x,dose,label\n" + "0.5,0,false\n" * 30)
    data = fw_plugins.load_data(tmp_path / "rows.csv", model)
    assert fw_plugins.evaluate(model, data, 0.5, progress=False).robust_accuracy == 0


def test_a_range_that_the_rows_cannot_show_is_refused_unless_the_column_is_frozen(doses):
    model, rows = doses
    with pytest.raises(InputError, match=r"same dose.*range:FILE"):
        evaluate(model, rows, eps=0.5, scale="range")
    frozen = Constraints(frozen=["dose"])
    assert evaluate(model, rows, eps=0.5, scale="range", constraints=frozen).proved.all()


def encoded():
    return make_column_transformer((OneHotEncoder(), ["zone"]), remainder="passthrough")


def with_square(rows):
    return rows.assign(square=rows.x**2)


def as_reversed_array(rows):
    return rows.to_numpy(float)[:, ::-1]


READERS_OF_CODES = {
    "lightgbm": lambda x, y: LGBMClassifier(n_estimators=9, verbose=-1, n_jobs=1).fit(
        x, y, categorical_feature=["zone"]
    ),
    "xgboost": lambda x, y: XGBClassifier(
        n_estimators=9, feature_types=["q", "c", "q"], enable_categorical=True, n_jobs=1
    ).fit(x, y),
    "histogram": lambda x, y: HistGradientBoostingClassifier(
        max_iter=20, categorical_features=["zone"]
    ).fit(x, y),
    "function": lambda x, y: make_pipeline(
        FunctionTransformer(with_square), encoded(), LogisticRegression()
    ).fit(x, y),
    "no names": lambda x, y: make_pipeline(
        FunctionTransformer(as_reversed_array),
        make_column_transformer((OneHotEncoder(), [1])),
        LogisticRegression(),
    ).fit(x, y),
    "booster behind a function": lambda x, y: make_pipeline(
        FunctionTransformer(with_square), LGBMClassifier(n_estimators=9, verbose=-1, n_jobs=1)
    ).fit(x, y, lgbmclassifier__categorical_feature=["zone"]),
}


@pytest.mark.parametrize("fitted", READERS_OF_CODES.values(), ids=READERS_OF_CODES)
def test_codes_that_the_model_takes_as_categories_may_change(table, fitted):
    model = fitted(table, (table.zone == 2) * 1)
    assert evaluate(model, table[table.zone == 0][:1], **ONE_CATEGORY).robust_accuracy == 0


def test_codes_inside_a_transformed_target_may_change(table):
    model = TransformedTargetRegressor(make_pipeline(encoded(), LinearRegression()))
    model.fit(table, 9.0 * (table.zone == 2))
    assert evaluate(model, table[:3], task=tasks.Regression(5), **ONE_CATEGORY).robust_accuracy == 0


def shifted(rows):
    return rows.assign(zone=rows.zone + 10)


def test_codes_that_a_function_changes_are_named_until_the_user_lists_them(table):
    model = make_pipeline(FunctionTransformer(shifted), encoded(), LogisticRegression())
    model.fit(table, table.zone == 2)
    result = evaluate(model, table[:3], **ONE_CATEGORY)
    assert not result.is_reliable
    assert any("zone" in finding and "categories" in finding for finding in result.findings)
    listed = Constraints(category_changes=1, categories={"zone": range(4)})
    assert evaluate(model, table[:3], **ONE_CATEGORY | {"constraints": listed}).robust_accuracy == 0


@pytest.mark.parametrize(("count", "dtype"), [(1, bool), (100, bool), (100, int), (100, float)])
@pytest.mark.parametrize("form", ["drop_first", "empty cell"])
def test_dummies_are_one_category(table, form, count, dtype):
    jobs = table.zone.map({0: "a" if form == "drop_first" else None, 1: "b", 2: "c", 3: "b"})
    rows = pd.get_dummies(
        table[["x"]].assign(job=jobs), drop_first=form == "drop_first", dtype=dtype
    )
    model = DecisionTreeClassifier(random_state=0).fit(rows, rows.job_c)
    result = evaluate(
        model, rows[table.zone.eq(1) if count == 1 else slice(None)][:count], **ONE_CATEGORY
    )
    changed = result.changed_rows()
    assert result.robust_accuracy == 0
    assert (changed.job_b * 1 + changed.job_c * 1 <= 1).all()


def test_flags_that_few_rows_make_look_like_dummies_prove_nothing(table):
    rows = table[["x"]].assign(has_car=table.owner, has_debt=table.zone > 1)
    model = DecisionTreeClassifier().fit(rows, rows.has_car & rows.has_debt)
    rows = rows[rows.has_car & ~rows.has_debt][:3]
    result = evaluate(model, rows, **ONE_CATEGORY)
    assert not result.proved.any()
    assert not result.is_reliable
    flags = Constraints(category_changes=1, categories={"has_car": [False, True]})
    assert evaluate(model, rows, **ONE_CATEGORY | {"constraints": flags}).robust_accuracy == 0


def test_l0_says_which_categories_stay(table):
    model = DecisionTreeClassifier().fit(table, table.owner)
    limits = Constraints(bounds={"x": (-5, 5), "zone": (0, 3)})
    result = evaluate(model, table[:5], eps=2, norm="L0", constraints=limits)
    assert "The categories that stay, unless category_changes is set: owner." in result.remarks


def test_a_run_on_a_table_grows_by_rows(table, tmp_path, without_pages):
    labels = table.x > 0
    model = DecisionTreeClassifier().fit(table, labels)
    for count in (10, 40):
        data = table[:count], labels[:count]
        result = fw_plugins.run_evaluation(model, data, tmp_path, 0.3, progress=False)
    assert result.robust.equal(evaluate(model, table[:40], eps=0.3).robust)
    with pytest.raises(InputError, match="data was different then"):
        fw_plugins.run_evaluation(model, (table[1:41], labels[1:41]), tmp_path, 0.3)


@pytest.mark.parametrize("dtype", [int, float])
def test_a_lone_dummy_of_numbers_gives_no_proof_until_it_is_named(dtype):
    number = np.arange(60)
    words = {
        "home_type": np.array(["a", "b", "c"])[number % 3],
        "sex": np.where(number % 2, "m", "f"),
    }
    rows = pd.get_dummies(
        pd.DataFrame({"age": number + 0.5, **words}), drop_first=True, dtype=dtype
    )
    model = LogisticRegression().fit(rows, number % 2)

    def evaluate(**settings):
        constraints = fw_plugins.Constraints(category_changes=1, frozen=["home_type"], **settings)
        return fw_plugins.evaluate(
            model, (rows, number % 2), 1, scale={"age": 1}, constraints=constraints, effort="quick"
        )

    unsure = evaluate()
    assert not unsure.proved.any()
    assert "sex_m" in " ".join(unsure.findings)
    assert evaluate(one_hot={"sex": ["sex_m"]}).robust_accuracy == 0
