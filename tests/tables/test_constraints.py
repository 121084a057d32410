"""Tables under constraints, against a list of every allowed row that shares no code with ours."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from art.estimators.classification import PyTorchClassifier
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import fw_plugins
from fw_integrations import art, torchattacks
from fw_plugins import Constraints
from fw_plugins.evaluation.ensemble.plan import PLANS
from fw_plugins.problem.threat import Threat
from fw_plugins.runs.model_state import value_fingerprint
from fw_plugins.tables.columns import to_frame
from fw_plugins.tables.rules import parse_rules

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

QUICK = {"effort": "quick", "progress": False}
SCALE = {"months": 3, "amount": 2, "credits": 1}
CATEGORIES = {"job": ["clerk", "cook", "none"], "owner": [False, True]}
# Each rule, and by how much a table's rows break it.
RULES = {
    "amount <= 2 * months - 8": lambda t: t.amount - 2 * t.months + 8,
    "credits + owner < 4": lambda t: t.credits + t.owner - 3,
    "months - amount = 2": lambda t: abs(t.months - t.amount - 2),
}


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    """The solver and the table search must do the work. The others only show what they send."""
    short = {"coordinates": ((2, 8),), "squares": ((2, 8),), "ray_steps": 2, "asfw_steps": 2}
    monkeypatch.setitem(PLANS, "quick", replace(PLANS["quick"], **short))


@cache
def loans():
    random = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "months": random.integers(6, 15, 300),
            "job": random.choice(CATEGORIES["job"], 300),
            "amount": random.integers(2, 12, 300),
            "owner": random.random(300) < 0.5,
            "credits": np.where(random.random(300) < 0.2, np.nan, random.integers(1, 4, 300)),
        }
    )
    risk = x.amount - x.months + 1.5 * (x.job == "none") - x.owner + x.credits.fillna(2)
    return x, np.where(risk + random.normal(size=300) > -1.5, "bad", "good")


@cache
def pipeline(kind):
    classifier = {
        "linear": LogisticRegression(),
        "trees": GradientBoostingClassifier(n_estimators=8, learning_rate=0.5, random_state=0),
        "network": MLPClassifier(8, solver="lbfgs", alpha=1, max_iter=40, random_state=0),
    }[kind]
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer((OneHotEncoder(), ["job"]), remainder=numbers)
    return make_pipeline(steps, classifier).fit(*loans())


@dataclass
class Case:
    norm: str = "Linf"
    eps: float = 1.0
    changes: int = 1
    rules: tuple = ()
    frozen: tuple = ()
    only_rise: tuple = ()

    @property
    def settings(self):
        bounds = {"months": (6, 14), "amount": (2, 11), "credits": (1, 3)}
        constraints = Constraints(
            whole=["credits"],
            frozen=self.frozen,
            only_rise=self.only_rise,
            bounds=bounds,
            category_changes=self.changes,
            rules=self.rules,
        )
        return {"eps": self.eps, "norm": self.norm, "scale": SCALE, "constraints": constraints}

    def allowed(self, row):
        """Return every row that the attacker may make of a table with one row."""
        clean = row.iloc[0]
        values = {"months": range(6, 15), "amount": range(2, 12), "credits": [1, 2, 3]} | CATEGORIES
        stay = [name for name in values if name in self.frozen or pd.isna(clean[name])]
        values |= {name: [clean[name]] for name in stay}
        rows = pd.DataFrame(product(*values.values()), columns=list(values))[row.columns]
        moves = np.array([(rows[name] - clean[name]).fillna(0) * 6 / SCALE[name] for name in SCALE])
        changes = sum(rows[name] != clean[name] for name in CATEGORIES)
        if self.norm == "L0":
            keep = (moves != 0).sum(0) + changes <= self.eps
        else:
            order = {"Linf": np.inf, "L2": 2, "L1": 1}[self.norm]
            keep = np.linalg.norm(moves, order, axis=0) <= 6 * self.eps
        keep &= changes <= self.changes
        for name in self.only_rise:
            keep &= ~(rows[name] < clean[name])
        for rule in self.rules:
            keep &= ~(RULES[rule](rows) > max(RULES[rule](row).iloc[0], 0))
        return rows[keep]

    def robust(self, predict, x, y):
        return [(predict(self.allowed(x[n : n + 1])) == y[n]).all() for n in range(len(x))]


def keys(table):
    return set(map(tuple, table.fillna({"credits": -1}).to_numpy().tolist()))


def random_case(seed):
    random = np.random.default_rng(seed)
    norm = str(random.choice(["Linf", "L2", "L1", "L0"]))

    def some(names, chance):
        return tuple(name for name in names if random.random() < chance)

    return Case(
        norm,
        float(random.choice([1, 2] if norm == "L0" else [0.5, 1])),
        int(random.integers(3)),
        some(RULES, 0.35),
        some(["job", "amount"], 0.2),
        some(["credits", "amount", "owner"], 0.3),
    )


@pytest.mark.parametrize("kind", ["linear", "trees", "network"])
@settings(max_examples=1, deadline=None, derandomize=True, phases=[Phase.explicit, Phase.generate])
@given(seed=st.integers(1, 10**6))
@example(seed=0)  # L0, with a strict rule and a change of category
def test_the_count_is_that_of_brute_force_and_the_model_sees_allowed_rows_only(kind, seed):
    case, model, rows = random_case(seed), pipeline(kind), slice(seed % 290, seed % 290 + 4)
    x, y = loans()[0][rows], loans()[1][rows]
    data, seen, predict = fw_plugins.load_data(x.assign(label=y), model), [], model.predict
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "predict", lambda table: seen.append(table) or predict(table))
        result = fw_plugins.evaluate(model, data, **case.settings, **QUICK)
    assert result.robust.tolist() == case.robust(model.predict, x, y)
    assert result.proved.tolist() == (result.robust & (kind != "network")).tolist()
    examples = to_frame(data.columns, result.adversarial.numpy())
    could_exist = set()
    for one in (slice(n, n + 1) for n in range(len(x))):
        assert keys(examples[one]) <= keys(case.allowed(x[one]))
        could_exist |= keys(replace(case, eps=99).allowed(x[one]))  # slopes are measured past eps
    assert keys(pd.concat(seen)) <= could_exist
    assert {str(table.months.dtype) + str(table.owner.dtype) for table in seen} == {"int64bool"}


@pytest.mark.parametrize(
    ("kind", "drop_first"), [("trees", True), ("trees", False), ("torch", True)]
)
def test_one_hot_columns_are_found_and_stay_one_hot(kind, drop_first):
    x, y = loans()
    x, y = x.fillna({"credits": 2}), (y == "bad") * 1

    def encoded(table):
        table = table.astype({"job": pd.CategoricalDtype(CATEGORIES["job"])})
        return pd.get_dummies(table, drop_first=drop_first, dtype=int)

    if kind == "trees":
        model = DecisionTreeClassifier(max_depth=6, random_state=0).fit(encoded(x), y)
        predict = model.predict
    else:
        fitted, model = LogisticRegression().fit(encoded(x), y), nn.Linear(7 - drop_first, 1)
        model.weight.data, model.bias.data = map(torch.Tensor, (fitted.coef_, fitted.intercept_))
        predict = fitted.predict
    case, x, y = Case("L1", 0.5), x[:14], y[:14]
    options = case.settings
    if drop_first:  # these could as well be two flags, so they must be declared
        group = {"job": ["job_cook", "job_none"]}
        options["constraints"] = vars(options["constraints"]) | {"one_hot": group}
        del options["constraints"]["columns"]
    result = fw_plugins.evaluate(model, (encoded(x), y), **options, **QUICK)
    robust = case.robust(lambda rows: predict(encoded(rows)), x, y)
    assert result.robust.tolist() == robust
    assert robust != Case("L1", 0.5, changes=0).robust(lambda rows: predict(encoded(rows)), x, y)
    assert set(result.adversarial[:, 4:].sum(1).tolist()) == {1, 1 - drop_first}


@settings(max_examples=8, deadline=None, derandomize=True, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), norm=st.sampled_from(["Linf", "L2", "L1"]))
def test_every_point_rounds_to_a_row_that_keeps_the_constraints(seed, norm):
    generator = torch.Generator().manual_seed(seed)
    hot = [torch.eye(n)[torch.randint(n, (40,), generator=generator)] for n in (3, 2)]
    x = torch.cat([(9 * torch.rand(40, 3, generator=generator)).round(), *hot], 1)
    x[:, 2] += 0.37
    constraints = Constraints(
        whole=[0, 1],
        only_fall=[1],
        one_hot=[[3, 4, 5], [6, 7]],
        category_changes=1,
        rules=["x0 + x2 / 2 + 3 * x4 <= 11"],
    )
    threat = Threat(norm=norm, eps=2.5, bounds=None, constraints=constraints)
    batch = threat.around(x, x.device).batch()
    direction = torch.randn(x.shape, generator=generator)
    for point in (batch.region.farthest(direction), batch.region.random_point(torch.arange(40))):
        rows = batch.inputs(point)
        assert batch.admits(rows).all()
        rows, clean = rows.double(), x.double()
        moves, order = rows - clean, {"Linf": np.inf, "L2": 2, "L1": 1}[norm]
        assert (moves[:, :3].norm(order, dim=1) <= 2.5001).all()
        assert (moves[:, :2] % 1 == 0).all()
        assert (moves[:, 1] <= 0).all()
        assert set(rows[:, 3:].flatten().tolist()) == {0, 1}
        assert (rows[:, 3:6].sum(1) * rows[:, 6:].sum(1) == 1).all()
        assert moves[:, 3:].abs().sum(1).max() == 2
        before, after = (t[:, 0] + t[:, 2] / 2 + 3 * t[:, 4] for t in (clean, rows))
        assert (after <= before.clamp_min(11) + 1e-9).all()


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_a_rule_between_continuous_columns_is_solved_exactly(norm):
    """The class turns at a + 2 b = 0, and the rule lets b rise only together with a."""
    model = LogisticRegression().fit([[0, 0], [1, 1]], [0, 1])
    model.coef_, model.intercept_ = np.array([[-1.0, 2.0]]), np.zeros(1)
    reach = {"Linf": 1, "L2": 0.5**0.5, "L1": 0.5}[norm]
    x = -reach * np.array([[0.999, 0.999], [1.001, 1.001]])
    constraints = Constraints(names=["a", "b"], rules=["b <= a"])
    result = fw_plugins.evaluate(model, (x, [0, 0]), 1, norm, bounds=None, constraints=constraints)
    assert result.robust.tolist() == result.proved.tolist() == [False, True]
    assert result.adversarial[0, 1] <= result.adversarial[0, 0]


@pytest.mark.parametrize("kind", ["trees", "network"])
def test_a_curve_from_zero_with_a_target(kind):
    model, (x, y) = pipeline(kind), (part[:7] for part in loans())
    options = Case("L1").settings | {"eps": [0, 0.5, 1], "targets": 1}
    result = fw_plugins.evaluate(model, (x, y), **options, **QUICK)
    bad = y == "bad"
    for eps, share in result.curve.items():
        assert share == np.mean(Case("L1", eps).robust(model.predict, x[bad], y[bad]))


@pytest.mark.parametrize("changes", [0, 1])
def test_a_smooth_model_is_not_called_stepped_for_the_threats_own_steps(changes):
    """Here only whole numbers move, or only categories."""
    model, (x, y) = pipeline("network"), (part[4:10] for part in loans())
    case = Case(eps=0.5, changes=changes, frozen=tuple(SCALE) if changes else ())
    result = fw_plugins.evaluate(model, (x, y), **case.settings, **QUICK)
    assert result.robust.tolist() == case.robust(model.predict, x, y)
    assert result.robust.any()
    assert result.is_reliable


def test_what_was_taken_as_what_and_the_rows_that_break_a_rule_are_reported():
    model, (x, y) = pipeline("linear"), (part[:8] for part in loans())
    options = Case(eps=0.5, rules=("amount <= 2 * months - 8",)).settings
    result = fw_plugins.evaluate(model, (x, y), **options, chunk_size=3, **QUICK)
    rows = ", ".join(map(str, np.flatnonzero(x.amount > 2 * x.months - 8)))
    assert f"'amount <= 2 * months - 8' is broken by row {rows} (" in str(result)
    assert "so stay: credits" in str(result)
    assert "1 category may change" in str(result)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"eps": 0.5, "constraints": Constraints(whole="credits")},
            "no change at all.*months, amount",
        ),
        ({"constraints": Constraints(frozen=list(SCALE))}, "no change at all"),
        ({"constraints": Constraints(frozen="month")}, "no such column.*months"),
        ({"constraints": Constraints(only_rise="job")}, "have no order"),
        ({"constraints": Constraints(bounds={"months": (9, None)})}, "outside its bounds"),
        ({"constraints": {"froze": ["job"]}}, "no setting 'froze'"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        fw_plugins.evaluate(pipeline("linear"), loans(), **{"eps": 1} | options)


def test_rules_are_parsed_and_never_run():
    low, high = parse_rules("0 < `net pay` / 2 - (a - 3) * 4 <= a")
    assert (low.coefficients, low.limit, low.is_strict) == ({"net pay": -0.5, "a": 4}, 12, True)
    assert (high.coefficients, high.limit) == ({"net pay": 0.5, "a": -5}, -12)
    for text in ("a * b <= 1", "print(a) < 1", "a.b < 1", "a + b", "a != 1", "1 < 2", "a b < 1"):
        with pytest.raises(ValueError, match="The rule"):
            Constraints(rules=[text])


def test_the_config_file_and_its_run_folder(tmp_path, monkeypatch, command):
    monkeypatch.setattr(fw_plugins, "loan_model", pipeline("trees"), raising=False)
    x, y = loans()
    x.assign(label=y).to_csv("loans.csv", index=False)
    config = (
        "model: fw_plugins:loan_model\ndata: loans.csv\neps: 1\nout: run\n"
        "scale: {months: 3, amount: 2, credits: 1}\n"
        "constraints:\n  category_changes: 1\n  rules: [credits + owner < 4]\n"
        "  bounds: {months: [6, 14], amount: [2, 11], credits: [1, 3]}\n"
    )
    (tmp_path / "c.yaml").write_text(config)
    for count in ("3", "6"):
        code, _, error = command("evaluate", "--config", "c.yaml", "--n", count)
        assert code == 0, error
    robust = Case(rules=("credits + owner < 4",)).robust(pipeline("trees").predict, x[:6], y)
    assert fw_plugins.load_evaluation("run").proved.tolist() == robust
    assert command("evaluate", "--config", "c.yaml", "--n", "6", "--constraints", "{}")[0] == 2


def test_attacks_and_training_change_one_hot_groups():
    """Only the category tells the class, so the class can always be changed."""
    x, y = torch.cat([torch.ones(12, 1), torch.eye(3).repeat(4, 1)], 1), torch.arange(12) % 3
    model = nn.Linear(4, 3, bias=False)
    model.weight.data = torch.eye(4)[1:]
    constraints = Constraints(one_hot={"job": [1, 2, 3]}, whole=[0], category_changes=1)
    threat = {"eps": 1.5, "bounds": None, "constraints": constraints}
    found = fw_plugins.ASFW(steps=3, **threat)(model, x, y)
    assert found.success.all()
    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), (4,), 3)
    hosted = [
        torchattacks.ASFW(model, steps=3, **threat)(x, y),
        art.AutoStochasticFrankWolfe(
            classifier, eps=1.5, max_iter=3, constraints=constraints
        ).generate(x.numpy(), y.numpy()),
    ]
    hosted = torch.cat(list(map(torch.as_tensor, hosted)))
    assert (model(hosted).argmax(1) != y.repeat(2)).all()
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    fw_plugins.AdversarialTrainer(model, optimizer, **threat).step(x, y)
    assert (seen[-1][:, 1:].argmax(1) != y).all()
    rows = torch.cat([*seen, found.adversarial, hosted])
    assert (rows % 1 == 0).all()
    assert (rows[:, 1:].sum(1) == 1).all()


def test_other_words_make_another_run():
    x, y = loans()
    model = DummyClassifier().fit(x, y)  # which lists no categories
    tables = (x.assign(label=y).replace({"cook": word}) for word in ("cook", "cool"))
    one, other = (fw_plugins.load_data(table, model).constraints() for table in tables)
    assert value_fingerprint(one) != value_fingerprint(other)


class Network(nn.Module):
    """A linear layer for three classes, with any code around it."""

    def __init__(self, forward):
        super().__init__()
        self.layer, self.code = nn.Linear(7, 3), forward
        self.layer.weight.data = torch.randn(3, 7, generator=torch.Generator().manual_seed(3))
        self.layer.bias.data = -self.layer.weight.data @ torch.tensor([9, 6, 0, 2, 0, 0, 1.0])

    def forward(self, x):
        return self.code(self.layer, x)


NORM = nn.BatchNorm1d(7).eval()
NETWORKS = {
    "bare": (lambda f, x: f(x), True),
    "normalised": (lambda f, x: f(NORM(x.flatten(1).sub_(0.5) / 1.1)).softmax(1), True),
    "one sigmoid": (lambda f, x: f(x)[:, 0].sigmoid(), True),
    "half a gradient": (lambda f, x: f(x) / 9 + f(x).detach(), True),
    "a far kink": (lambda f, x: f(x.clamp_max(99)), False),
    "a product": (lambda f, x: f(x + x * x / 999), False),
    "a branch": (lambda f, x: f(x) if x.sum() < 1e9 else -f(x), False),
    "a branch outside torch": (lambda f, x: f(x) if x.tolist()[0][0] < 99 else -f(x), False),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_torch_model_is_proved_only_if_it_is_linear(name):
    def encoded(table):
        table = table.astype({"job": pd.CategoricalDtype(CATEGORIES["job"])})
        return pd.get_dummies(table, dtype=int)

    def predict(table):
        scores = network(torch.tensor(encoded(table).to_numpy(np.float32)))
        return (scores.argmax(1) if scores.ndim > 1 else (scores > 0.5) * 1).numpy()

    (code, is_linear), case = NETWORKS[name], Case("L1", 0.5)
    x, network = loans()[0].fillna({"credits": 2})[: 6 if is_linear else 3], Network(code).eval()
    model, y = fw_plugins.LoadedModel(network, columns=list(encoded(x))), predict(x)
    result = fw_plugins.evaluate(model, (x, y), **case.settings, **QUICK)
    assert result.robust.tolist() == case.robust(predict, x, y)
    assert result.robust.any()
    assert result.proved.tolist() == (result.robust & is_linear).tolist()
    changed = result.changed_rows()
    assert (predict(changed) != y[changed.index]).all()
