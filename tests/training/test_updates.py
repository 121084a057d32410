"""What reaches the weights: settings, optimizers, schedulers and an epoch's last batch."""

from inspect import signature

import pytest
import torch
from timm.optim import Lookahead
from timm.scheduler import PlateauLRScheduler
from torch.optim import LBFGS, SGD, lr_scheduler

from fw_plugins import AdversarialTrainer, InputError
from fw_plugins.budgets import Fixed
from models import Counter, distance, linear_problem


class TwoHalfSteps(SGD):
    def first_step(self):
        raise AssertionError("too late")


class Insistent(SGD):
    def step(self, closure=None):
        return closure()


def trainer_of(model, **settings):
    return AdversarialTrainer(model, SGD(model.parameters(), 0.1), budget=Fixed(1), **settings)


@pytest.mark.parametrize(
    "kind", [LBFGS, TwoHalfSteps, Insistent, lambda weights: Lookahead(LBFGS(weights))]
)
def test_an_optimizer_that_needs_a_closure_is_refused(kind):
    model, x, y = linear_problem()
    with pytest.raises(InputError, match="needs a closure"):
        AdversarialTrainer(model, kind(model.parameters())).step(x, y)
    assert torch.equal(model[1].weight, linear_problem()[0][1].weight)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_timms_plateau_scheduler_decays_across_a_restart(mode, monkeypatch, tmp_path):
    class Tolerant(lr_scheduler.ReduceLROnPlateau):
        """Older timm passes ``verbose``, which torch has dropped."""

        def __init__(self, optimizer, verbose=None, **settings):
            super().__init__(optimizer, **settings)

    monkeypatch.setattr(lr_scheduler, "ReduceLROnPlateau", Tolerant)
    for epochs in (2, 4):
        model, x, y = linear_problem()
        optimizer = SGD(model.parameters(), 1e-6)
        scheduler = PlateauLRScheduler(optimizer, 0.5, patience_t=1, mode=mode)
        trainer = AdversarialTrainer(model, optimizer, budget=Fixed(1), scheduler=scheduler)
        history = trainer.fit([(x, y)], epochs, out=tmp_path, progress=False)
    assert [epoch.learning_rate for epoch in history] == [1e-6] * 3 + [5e-7]


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(
    ("count", "size", "sizes"),
    [(68, 32, [32, 18, 18]), (48, 32, [32, 16]), (5, 2, [2, 3]), (4, 32, [4])],
)
def test_a_short_last_batch_is_evened_out(form, count, size, sizes):
    model, x, y = linear_problem(count=count)
    counter = Counter(model)
    batches = form(list(zip(x.split(size), y.split(size), strict=True)))
    trainer_of(counter, eps=0).fit(batches, 1, progress=False)
    assert counter.backwards == sizes


def test_a_short_last_accumulation_counts_for_less():
    model, x, y = linear_problem(count=4)
    trainer = AdversarialTrainer(model, SGD(model.parameters(), 0.0), eps=0, accumulate=8)
    lengths = []
    for batches in (8, 9):
        trainer.fit([(x, y)] * batches, 1, progress=False)
        lengths.append(float(model[1].weight.grad.norm()))
    assert lengths[1] == pytest.approx(lengths[0] / 4)


def test_a_setting_that_is_set_takes_effect_or_is_refused():
    model, x, y = linear_problem()
    counter = Counter(model)
    trainer = trainer_of(counter, eps=0)
    trainer.perturb(x, y)
    trainer.eps, trainer.norm, trainer.budget = 0.1, "L2", Fixed(3)
    with pytest.raises(InputError, match="Linf"):
        trainer.budget = "adapt-e"
    assert distance(trainer.perturb(x, y), x, "L2").tolist() == pytest.approx([0.1] * 24, 1e-3)
    assert len(counter.backwards) == 3
    trainer.load_state_dict(trainer_of(counter).state_dict())
    assert trainer.step_schedule.steps == 3
    for name in (*signature(AdversarialTrainer).parameters, "threat", "lr", "steps"):
        with pytest.raises(InputError, match=name):
            setattr(trainer, name, "a word")


@pytest.mark.parametrize(
    "wrong",
    [{"accumulate": True}, {"max_grad_norm": True}, {"scheduler": "cosine"}, {"loss": "ce"}],
)
def test_types_are_strict(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        trainer_of(linear_problem()[0], **wrong)


def test_evenly_mixed_labels_train_and_multi_hot_ones_do_not():
    model, x, y = linear_problem(3)
    two_hot = torch.eye(3)[y] + torch.eye(3)[y].roll(1, 1)
    assert trainer_of(model).step(x, two_hot / 2) > 0
    with pytest.raises(InputError, match=r"add up to 2.*tasks\.MultiLabel"):
        trainer_of(model).step(x, two_hot)
