import pickle

import pytest
import torch
import torchattacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fw_integrations.torchattacks import ASFW, SFW
from fw_plugins import steps
from models import Then, best_margin, count_correct, digits_problem, distance, linear_problem

MEAN, STD = [0.4, 0.5, 0.6], [0.1, 0.2, 0.4]
both = pytest.mark.parametrize("kind", [SFW, ASFW])


def normalise(x):
    return (x - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def restore(x):
    return x * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1)


def test_one_step_of_sfw_is_the_hosts_fgsm():
    model, x, y = digits_problem()
    model = Then(model, lambda z: z / 3)  # or FGSM's own gradient rounds away
    ours = SFW(model, eps=0.1, steps=1)(x, y)
    torch.testing.assert_close(ours, torchattacks.FGSM(model, eps=0.1)(x, y))


@both
def test_attributes_are_read_at_each_call_and_printed(kind):
    model, x, y = linear_problem()
    attack = kind(model)
    assert isinstance(attack, torchattacks.attack.Attack)
    attack.eps = torch.full((len(x),), 0.02)
    assert torch.equal(attack.run(x, y).success, best_margin(model, x, y, 0.02) > 0)
    attack.eps = 0.25
    assert repr(attack).startswith(f"{kind.__name__}(")
    assert "eps=0.25" in repr(attack)


@both
@pytest.mark.parametrize("mode", ["label", "function", "least likely", "random"])
def test_targeted_modes_under_normalisation(kind, mode):
    plain, x, y = linear_problem(5)
    model = Then(plain, lambda z: {"logits": z}, before=restore)
    attack = kind(model, eps=0.29, batch_size=8)
    attack.set_normalization_used(MEAN, STD)
    labels, targets, seen = torch.eye(5)[y], (y + 1) % 5, []
    if mode == "label":
        attack.set_mode_targeted_by_label(quiet=True)
        labels = targets
    elif mode == "function":
        attack.set_mode_targeted_by_function(lambda x, y: seen.append(x) or (y + 1) % 5, quiet=True)
    elif mode == "least likely":
        attack.set_mode_targeted_least_likely(quiet=True)
        targets = plain(x).argmin(1)
    else:
        attack.set_mode_targeted_random(quiet=True)

    result = attack.run(normalise(x), labels)
    predictions = plain(restore(result.adversarial)).argmax(1)
    assert result.success.all()
    assert (predictions != y).all() if mode == "random" else torch.equal(predictions, targets)
    if mode == "function":
        torch.testing.assert_close(seen, [x])


@both
def test_normalisation_survives_an_exception(kind):
    model, x, y = linear_problem()
    x[:, :, 0, :2] = torch.tensor([0.0, 1.0])
    y = model(x).argmax(1)
    attack = kind(Then(model, before=restore), eps=0.02)
    attack.set_normalization_used(MEAN, STD)
    with pytest.raises(ValueError, match="labels"):
        attack(normalise(x), y[1:])
    examples = restore(attack(normalise(x), y))
    assert 0.0199 < distance(examples, x).max() < 0.020001
    assert -1e-6 < examples.min() < examples.max() < 1 + 1e-6
    assert count_correct(model, examples, y) == count_correct(model, kind(model, eps=0.02)(x, y), y)


@both
@pytest.mark.parametrize("modes", [(False, False, False), (True, False, True), (True, True, False)])
def test_set_model_training_mode(kind, modes):
    _, x, y = linear_problem()
    model = nn.Sequential(
        nn.Flatten(), nn.BatchNorm1d(48), nn.Dropout(0.1), nn.Linear(48, 2)
    ).eval()
    seen = set()
    model.register_forward_hook(
        lambda m, *_: seen.add((m.training, m[1].training, m[2].training)) and None
    )
    attack = kind(model, eps=0.01, steps=4)
    attack.set_model_training_mode(*modes)
    attack(x, y)
    assert seen == {modes}
    assert not any(module.training for module in model.modules())
    assert model[1].num_batches_tracked == 0


def test_as_members_of_a_multiattack():
    plain, x, y = linear_problem()
    model = Then(plain, before=restore)
    attack = torchattacks.MultiAttack([SFW(model, eps=0.005), ASFW(model, eps=0.02)])
    attack.set_normalization_used(MEAN, STD)
    examples = restore(attack(normalise(x), y))
    assert torch.equal(plain(examples).argmax(1) != y, best_margin(plain, x, y, 0.02) > 0)
    assert distance(examples, x).max() < 0.020001


@both
@pytest.mark.parametrize("save_type", ["float", "int"])
@pytest.mark.parametrize(("norm", "eps"), [("Linf", 5.5 / 255), ("L2", 0.1)])
def test_saved_examples_are_within_eps_and_as_reported(kind, save_type, norm, eps, tmp_path):
    plain, x, _ = linear_problem()
    x = (x * 255).round() / 255
    y = plain(x).argmax(1)
    attack = kind(Then(plain, before=restore), norm=norm, eps=eps, steps=10)
    attack.set_normalization_used(MEAN, STD)
    loader = DataLoader(TensorDataset(normalise(x), y), batch_size=10)
    path = tmp_path / "examples.pt"
    accuracy, *_ = attack.save(loader, path, False, return_verbose=True, save_type=save_type)

    stored, _ = next(iter(attack.load(path)))
    assert distance(stored, x, norm).max() <= eps * 1.0001
    assert 0 < accuracy == pytest.approx(100 * count_correct(plain, stored, y) / len(x))
    assert accuracy < 100


@both
def test_pickling(kind):
    model, x, y = linear_problem(5)
    attack = kind(model, eps=0.1, steps=5)
    attack.set_mode_targeted_least_likely(quiet=True)
    assert torch.equal(pickle.loads(pickle.dumps(attack))(x, y), attack(x, y))


def test_sfw_in_a_training_loop_draws_a_new_start_each_time():
    model, x, y = linear_problem()
    attack = SFW(model, steps=1, random_start=True, step_rule=steps.Constant(0.5))
    assert not torch.equal(attack(x, y), attack(x, y))
