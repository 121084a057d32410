import copy
from functools import partial

import numpy as np
import pytest
import torch
from art.attacks.evasion import AutoAttack, FastGradientMethod, ProjectedGradientDescent
from art.defences.preprocessor import FeatureSqueezing, GaussianAugmentation, SpatialSmoothing
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import PyTorchClassifier, SklearnClassifier
from art.exceptions import EstimatorError
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from entries import ART_NORMS, art_classifier
from fw_integrations.art import AutoStochasticFrankWolfe, StochasticFrankWolfe
from models import DUAL, Then, best_margin, digits_problem, distance, linear_problem

both = pytest.mark.parametrize("kind", [StochasticFrankWolfe, AutoStochasticFrankWolfe])

# ART takes scikit-learn's default for `probability`, a string since 1.9, for true.
svc = partial(SVC, probability=False)


def linear(classes=2, **options):
    model, x, y = linear_problem(classes, **options)
    return art_classifier(model, x.shape[1:], classes), x.numpy(), y.numpy()


def count_correct(classifier, x, y):
    return int((classifier.predict(x).argmax(1) == y).sum())


@both
def test_set_params_changes_all_or_nothing(kind):
    classifier, x, y = linear(5)
    attack = kind(classifier, targeted=True)
    assert attack.targeted
    attack.set_params(eps=0.29, verbose=False)
    for bad in ({"norm": 3}, {"max_iter": 0}, {"eps_step": -1}, {"loss_type": "hinge"}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            attack.set_params(eps=0.001, **bad)
    assert "eps=0.29" in repr(attack)
    targets = (y + 1) % 5
    assert count_correct(classifier, attack.generate(x, targets), targets) == len(x)


@both
def test_without_labels_even_for_a_single_logit(kind):
    model, x, y = linear_problem()
    classifier = art_classifier(Then(model, lambda z: z[:, 1:] - z[:, :1]), x.shape[1:], 2)
    examples = torch.from_numpy(kind(classifier, eps=0.02).generate(x.tolist())).float()
    assert torch.equal(model(examples).argmax(1) != y, best_margin(model, x, y, 0.02) > 0)


@pytest.mark.parametrize("shape", [(4,), (3, 1, 1), (24, 1, 1, 1), (24, 3, 4, 4)])
def test_array_eps_and_masks_broadcast(shape):
    classifier, x, y = linear()
    rng = np.random.default_rng(0)
    eps, mask = rng.uniform(0.01, 0.1, shape), rng.random(shape) < 0.7
    examples = StochasticFrankWolfe(classifier, eps=eps).generate(x, y, mask=mask)
    np.testing.assert_allclose(
        np.abs(examples - x), np.broadcast_to(eps * mask, x.shape), atol=1e-6
    )


def test_a_flat_eps_is_per_feature_even_with_as_many_samples():
    classifier, x, y = linear(shape=(5,), count=5)
    eps = np.linspace(0.01, 0.05, 5)
    examples = StochasticFrankWolfe(classifier, eps=eps).generate(x, y)
    np.testing.assert_allclose(np.abs(examples - x), np.tile(eps, (5, 1)), atol=1e-6)


@both
@pytest.mark.parametrize("clip_values", [None, (0, 255)])
def test_raw_units_with_preprocessing_and_channels_last(kind, clip_values):
    model, x, y = linear_problem(shape=(4, 4, 3))
    mean, std = np.array([10.0, 20, 30]), np.array([255.0, 255, 255])
    classifier = art_classifier(
        model,
        (4, 4, 3),
        2,
        clip_values=clip_values,
        preprocessing=(mean, std),
        channels_first=False,
    )
    raw = (x.numpy() * std + mean).astype(np.float32)
    examples = kind(classifier, eps=0.02 * 255).generate(raw, y.numpy())
    assert (
        count_correct(classifier, examples, y.numpy()) == (best_margin(model, x, y, 0.02) < 0).sum()
    )


def test_clip_values_per_feature():
    model, x, y = linear_problem(shape=(6,))
    low, high = x.amin(0).numpy(), x.amax(0).numpy()
    classifier = art_classifier(model, (6,), 2, clip_values=(low, high))
    examples = StochasticFrankWolfe(classifier, 2, eps=5).generate(x.numpy(), y.numpy())
    assert ((examples == low) | (examples == high)).all()


@pytest.mark.parametrize(
    "defence",
    [FeatureSqueezing((0, 1), 3), SpatialSmoothing(2, channels_first=True, clip_values=(0, 1))],
)
def test_numpy_defences_are_attacked_along_arts_own_gradient_estimate(defence):
    model, x, y = digits_problem()
    x, y = x.numpy(), y.numpy()
    # FeatureSqueezing returns float64, on which ART's own predict would fail.
    model = Then(model, before=torch.Tensor.float)
    classifier = art_classifier(model, (1, 8, 8), preprocessing_defences=defence)
    one_step = StochasticFrankWolfe(classifier, eps=0.1, max_iter=1).generate(x, y)
    theirs = FastGradientMethod(classifier, eps=0.1).generate(x, y)
    slope = abs(classifier.loss_gradient(x, np.eye(10)[y]))
    above_noise = slope > 0.01 * slope.max((1, 2, 3), keepdims=True)
    assert np.allclose(one_step[above_noise], theirs[above_noise], atol=1e-6)

    pgd = ProjectedGradientDescent(classifier, eps=0.1, eps_step=0.025, max_iter=10, verbose=False)
    result = AutoStochasticFrankWolfe(classifier, eps=0.1).run(x, y)
    left = count_correct(classifier, result.adversarial.numpy(), y)
    assert left == (~result.success).sum()
    assert (
        left
        <= count_correct(classifier, pgd.generate(x, y), y) + 1
        < count_correct(classifier, x, y)
    )


def test_defences_for_training_only_are_left_out():
    model, x, y = linear_problem()
    defence = GaussianAugmentation(sigma=5.0, augmentation=False)
    classifier = art_classifier(model, x.shape[1:], 2, preprocessing_defences=defence)
    result = AutoStochasticFrankWolfe(classifier, eps=0.02).run(x.numpy(), y.numpy())
    assert torch.equal(result.success, best_margin(model, x, y, 0.02) > 0)


def test_a_pytorch_classifier_is_reached_without_arts_numpy_calls():
    classifier, x, y = linear()
    classifier.predict = classifier.loss_gradient = None
    assert AutoStochasticFrankWolfe(classifier, eps=0.2).run(x, y).success.all()


def test_a_classifier_with_its_own_predict_is_attacked_through_it():
    class Shifted(PyTorchClassifier):
        def predict(self, x, **kwargs):
            return super().predict(x, **kwargs) + np.array([0, 1], dtype=np.float32)

    model, x, _ = linear_problem()
    classifier = Shifted(model, torch.nn.CrossEntropyLoss(), x.shape[1:], 2, device_type="cpu")
    shifted = copy.deepcopy(model)
    shifted[1].bias.data[1] += 1
    result = StochasticFrankWolfe(classifier, eps=0.02).run(x.numpy())
    torch.testing.assert_close(result.margin, best_margin(shifted, x, shifted(x).argmax(1), 0.02))


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("learner", [LogisticRegression(), LinearSVC(), svc(kernel="linear")])
def test_linear_scikit_learn_models_fall_as_the_closed_form_says(learner, norm):
    _, x, y = linear_problem(shape=(6,), count=40)
    x, y = x.double().numpy(), y.numpy()
    learner.fit((x - 0.5) / 0.1, y)
    classifier = SklearnClassifier(learner, clip_values=(0, 1), preprocessing=(0.5, 0.1))
    examples = AutoStochasticFrankWolfe(classifier, ART_NORMS[norm], 0.05, max_iter=10).generate(
        x, y
    )

    reach = 0.05 / 0.1 * np.linalg.norm(learner.coef_[0], DUAL[norm])
    safe = learner.decision_function((x - 0.5) / 0.1) * (2 * y - 1) > reach
    assert 0 < safe.sum() < len(x)
    np.testing.assert_array_equal(classifier.predict(examples).argmax(1) == y, safe)


@pytest.mark.parametrize("learner", [LogisticRegression(max_iter=500), svc()])
def test_multiclass_scikit_learn_models_fall_as_to_arts_pgd(learner):
    _, x, y = digits_problem(100)
    x, y = x.flatten(1).numpy(), y.numpy()
    classifier = SklearnClassifier(learner.fit(x[12:], y[12:]), clip_values=(0, 1))
    x, y = x[:12], y[:12]
    pgd = ProjectedGradientDescent(classifier, eps=0.15, eps_step=0.1, max_iter=3, verbose=False)
    ours = AutoStochasticFrankWolfe(classifier, eps=0.15, max_iter=3).generate(x, y)
    theirs = pgd.generate(x, np.eye(10)[y])
    assert (
        count_correct(classifier, ours, y)
        <= count_correct(classifier, theirs, y)
        < count_correct(classifier, x, y)
    )


def test_a_classifier_without_gradients_is_refused():
    _, x, y = linear(shape=(6,))
    with pytest.raises(EstimatorError):
        StochasticFrankWolfe(SklearnClassifier(DecisionTreeClassifier().fit(x, y)))


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.02), ("L2", 0.1), ("L1", 0.25)])
def test_as_members_of_arts_autoattack(norm, eps):
    model, x, y = linear_problem(3)
    classifier, order = art_classifier(model, x.shape[1:], 3), ART_NORMS[norm]
    members = [
        StochasticFrankWolfe(classifier, order, eps / 10),
        copy.deepcopy(AutoStochasticFrankWolfe(classifier, order, eps, max_iter=20, targeted=True)),
    ]
    ensemble = AutoAttack(classifier, order, eps, attacks=members, targeted=True)
    examples = ensemble.generate(x.numpy(), y.numpy())
    assert (
        count_correct(classifier, examples, y.numpy())
        == (best_margin(model, x, y, eps, norm) < 0).sum()
    )
    assert distance(examples, x, norm).max() <= eps * 1.0001


@both
def test_arts_adversarial_trainer_makes_a_model_more_robust(kind):
    model, x, y = digits_problem(200)
    x, y = x.numpy(), y.numpy()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    classifier = art_classifier(model, (1, 8, 8), optimizer=optimizer)
    judge = AutoStochasticFrankWolfe(classifier, eps=0.12, max_iter=10)
    before = count_correct(classifier, judge.generate(x, y), y)
    trainer = AdversarialTrainer(classifier, kind(classifier, eps=0.12, max_iter=3), ratio=1.0)
    trainer.fit(x, np.eye(10, dtype=np.float32)[y], batch_size=50, nb_epochs=15)
    assert count_correct(classifier, judge.generate(x, y), y) > before + 20
