"""The hosts' attack classes with a task, against the exact answers for linear models."""

import numpy as np
import pytest
import torch
from art.estimators.regression import PyTorchRegressor
from art.estimators.regression.scikitlearn import ScikitlearnRegressor
from sklearn.linear_model import LinearRegression

from fw_integrations import art, torchattacks
from fw_plugins import InputError, tasks
from linear_tasks import FEATURES, highest, linear, multi_label


def regression():
    """With one output and its own values for labels, each side has one best vertex."""
    model, x = linear(1, count=12)
    y, rows = model(x), torch.tensor([[1.0], [-1.0]]).expand(len(x), -1, -1)
    errors = highest(model, x, rows, torch.cat([-y, y], 1), 0.05, "Linf")
    return model, x, y[:, 0], errors


def torch_regressor(model):
    return PyTorchRegressor(model, torch.nn.MSELoss(), (FEATURES,), clip_values=(0, 1))


def scikit_regressor(model):
    x = torch.rand(40, FEATURES)
    return ScikitlearnRegressor(LinearRegression().fit(x, model(x)[:, 0]), clip_values=(0, 1))


@pytest.mark.parametrize("wrap", [torch_regressor, scikit_regressor])
def test_arts_regressors_get_the_exact_count(wrap):
    model, x, y, errors = regression()
    tolerance = errors.amax(1).sort().values[5:7].mean()
    attack = art.FrankWolfeAutoAttack(
        wrap(model), eps=0.05, task=tasks.Regression(tolerance), effort="quick"
    )
    examples = torch.from_numpy(attack.generate(x.numpy(), y.numpy()))
    assert torch.equal((model(examples)[:, 0] - y).abs() > tolerance, errors.amax(1) > tolerance)
    with pytest.raises(InputError, match=r"tasks\.Regression"):
        art.FrankWolfeAutoAttack(wrap(model))


@pytest.mark.parametrize("kind", [art.StochasticFrankWolfe, art.AutoStochasticFrankWolfe])
def test_arts_attacks_push_a_prediction_as_high_as_it_goes(kind):
    model, x, y, errors = regression()
    task = tasks.Regression(1.0, direction="up")
    examples = kind(torch_regressor(model), eps=0.05, max_iter=4, task=task).generate(x.numpy())
    np.testing.assert_allclose(model(torch.from_numpy(examples))[:, 0] - y, errors[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [torchattacks.SFW, torchattacks.ASFW, torchattacks.FWAutoAttack, torchattacks.FWMinimumNorm],
)
def test_torchattacks_classes_flip_a_chosen_label_wherever_they_can(kind):
    model, x, y, _, *planes = multi_label()
    can_flip = highest(model, x, *planes, 0.05, "Linf")[:, 1] > 0
    attack = kind(model, eps=0.05, task=tasks.MultiLabel(0.02, chosen=[1]))
    assert torch.equal((model(attack(x, y))[:, 1] > 0.02) != y[:, 1], can_flip)
    with pytest.raises(InputError, match="verbose=False"):
        attack.save([(x, y)])
