"""Training for outputs that are not one class."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import fw_plugins
from fw_plugins import AdversarialTrainer, InputError, tasks
from fw_plugins.budgets import Fixed
from fw_plugins.training.batches import augmented_with_masks
from models import digits_problem

_, X, DIGITS = digits_problem(24)
LABELS = torch.stack([DIGITS % 2 == 0, DIGITS > 4], 1).float()
MASKS = (X[:, 0] > 0.5).long()


def linear(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))


def per_pixel():
    torch.manual_seed(0)
    return nn.Conv2d(1, 2, 1)


def margin(output, y):
    return (0.5 - y) * output[:, 0]


CASES = {
    "multi-label": (lambda: linear(2), tasks.MultiLabel(), LABELS, nn.BCEWithLogitsLoss()),
    "regression": (lambda: linear(1), tasks.Regression(1.0), DIGITS[:, None].float(), nn.MSELoss()),
    "segmentation": (per_pixel, tasks.Segmentation(), MASKS, nn.CrossEntropyLoss()),
    "margin": (
        lambda: linear(1),
        tasks.Margin(margin),
        LABELS[:, 0],
        lambda output, y: nn.functional.softplus(margin(output, y)).mean(),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_lowers_the_textbook_loss_at_the_vertex_that_raises_it(case):
    build, task, y, loss = CASES[case]
    model, own, inputs = build(), build(), X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(own(inputs), y), inputs)
    expected = loss(own((X + 0.1 * gradient.sign()).clamp(0, 1)), y)
    expected.backward()
    SGD(own.parameters(), 0.01).step()
    optimizer = SGD(model.parameters(), 0.01)
    trainer = AdversarialTrainer(model, optimizer, task=task, eps=0.1, budget=Fixed(1))
    assert trainer.step(X, y) == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), own.state_dict())


@pytest.mark.parametrize("case", CASES)
def test_with_default_settings_each_task_learns_and_is_validated_as_evaluate_would(case):
    build, task, y, _ = CASES[case]
    model = build()
    trainer = AdversarialTrainer(model, Adam(model.parameters(), 0.1), task=task, eps=0.02)
    [epoch] = trainer.fit([(X, y)] * 30, 1, validation=(X[:8], y[:8]), progress=False)
    found = fw_plugins.evaluate(
        model, (X[:8], y[:8]), 0.02, task=task, effort="quick", progress=False
    )
    assert epoch.robust_accuracy == found.robust_accuracy > trainer.before.robust
    assert epoch.eps_share > 0.9
    assert not epoch.events


def test_similarity_keeps_embeddings_near_the_starting_ones_without_labels_and_resumes(tmp_path):
    seen = []

    def loss(output, references):
        seen.append(references)
        return (output - references).square().sum(1)

    def fitted(out, epochs):
        model = linear(4)
        settings = {"task": tasks.Similarity(0.9), "eps": 0.1, "budget": Fixed(1), "loss": loss}
        trainer = AdversarialTrainer(model, SGD(model.parameters(), 0.01), **settings)
        trainer.fit([X, X, X], epochs, validation=X[:8], out=out, progress=False)
        return trainer

    fitted(tmp_path, 1)
    resumed, whole = fitted(tmp_path, 2), fitted(None, 2)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    torch.testing.assert_close(seen[-1], linear(4)(X).detach())
    assert whole.history[-1].loss < whole.history[0].loss
    assert whole.before.clean == 1


def test_masks_move_with_their_images():
    x, masks = augmented_with_masks(X, MASKS, "crop-flip")
    assert torch.equal(masks, (x[:, 0] > 0.5).long())
    assert not torch.equal(masks, MASKS)


def test_mistakes_are_named_and_change_no_weight():
    model = per_pixel()
    before, settings = copy.deepcopy(model.state_dict()), {"task": tasks.Segmentation()}
    with pytest.raises(InputError, match="needs class labels"):
        AdversarialTrainer(model, objective="trades", **settings)
    trainer = AdversarialTrainer(model, SGD(model.parameters(), 0.1), **settings)
    trainer.perturb(X, MASKS)
    with pytest.raises(InputError, match="label 7"):
        trainer.step(X, 7 * MASKS)
    torch.testing.assert_close(model.state_dict(), before)
