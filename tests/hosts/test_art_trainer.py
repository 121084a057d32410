import numpy as np
import pytest
import torch
from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator
from art.defences.preprocessor import FeatureSqueezing, LabelSmoothing, Mixup
from art.estimators.classification import PyTorchClassifier
from art.estimators.regression.pytorch import PyTorchRegressor
from torch import nn

import fw_plugins
import networks
from fw_integrations.art import AdversarialTrainerFWAdapt
from fw_plugins.budgets import AdaptE, AdaptP, Fixed
from fw_plugins.objectives import Trades
from models import Counter, digits_problem


def classifier_of(model=None, loss=None, optimizer=torch.optim.SGD, classes=10, **options):
    torch.manual_seed(0)
    model = model or networks.digits()
    options = {"clip_values": (0, 1), "device_type": "cpu", **options}
    made = optimizer and optimizer(model.parameters(), lr=0.1)
    return PyTorchClassifier(
        model, loss or nn.CrossEntropyLoss(), (1, 8, 8), classes, made, **options
    )


def arrays(count=200):
    _, x, y = digits_problem(count)
    return x.numpy(), np.eye(10)[y]


def test_it_registers_trains_validates_and_follows_the_scheduler():
    fw_plugins.register("art")
    from art.defences import trainer as trainers

    classifier, (x, y) = classifier_of(networks.stateful()), arrays()
    scheduler = torch.optim.lr_scheduler.StepLR(classifier.optimizer, 4, 0.5)
    trainer = trainers.AdversarialTrainerFWAdapt(classifier, eps=0.05, verbose=False)
    trainer.fit(x, y, (x[:50], y[:50]), batch_size=20, nb_epochs=6, scheduler=scheduler)
    accuracy = (trainer.get_classifier().predict(x[:50]).argmax(1) == y[:50].argmax(1)).mean()
    assert trainer.history[-1].clean_accuracy == accuracy > 0.8
    assert [epoch.learning_rate for epoch in trainer.history] == [0.1] * 4 + [0.05] * 2
    assert classifier.model[2].num_batches_tracked == 60


def test_preprocessing_and_clip_values_are_applied_once():
    x, y = arrays(32)
    plain = classifier_of()
    AdversarialTrainerFWAdapt(plain, eps=0.125, verbose=False).fit(x, y, (x, y), 32, 1)
    in_bytes = classifier_of(clip_values=(0, 256), preprocessing=(0, 256))
    AdversarialTrainerFWAdapt(in_bytes, eps=32, verbose=False).fit(x * 256, y, (x * 256, y), 32, 1)
    torch.testing.assert_close(in_bytes.model.state_dict(), plain.model.state_dict())


def test_defences_for_fit_reach_the_classifiers_own_loss():
    seen = []

    class Spy(nn.CrossEntropyLoss):
        def forward(self, output, target):
            seen.append(target)
            return super().forward(output, target)

    defences = [
        LabelSmoothing(0.7),
        FeatureSqueezing((0, 1), 1, apply_fit=True, apply_predict=False),
    ]
    classifier = classifier_of(loss=Spy(), preprocessing_defences=defences)
    classifier.model.register_forward_pre_hook(lambda model, inputs: seen.append(inputs[0]))
    AdversarialTrainerFWAdapt(classifier, eps=0.1, verbose=False).fit(*arrays(16), nb_epochs=1)
    attacked, trained, target = seen[-3:]
    assert len(attacked.unique()) > len(trained.unique()) == 2
    assert target.amax(1).tolist() == pytest.approx([0.7] * 16)


def test_a_single_logit_with_binary_cross_entropy():
    x, y = arrays()
    is_low = (y.argmax(1) < 5).astype(np.float32)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 1))
    trainer = AdversarialTrainerFWAdapt(
        classifier_of(model, nn.BCEWithLogitsLoss(), classes=2), eps=0.01, verbose=False
    )
    trainer.fit(x, is_low, (x, is_low), 20, 10)
    assert trainer.history[-1].robust_accuracy > 0.7


def test_fit_generator_takes_each_epochs_batches():
    counter = Counter(networks.digits())
    trainer = AdversarialTrainerFWAdapt(
        classifier_of(counter), eps=0.1, norm=2, budget=Fixed(2), verbose=False
    )
    trainer.fit_generator(NumpyDataGenerator(*arrays(64), batch_size=16), nb_epochs=2)
    assert counter.backwards == [16] * (3 * 4 * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_a_config_saved_anywhere(tmp_path, encoding):
    text = "# ε\neps: 8/255\nbudget: adapt-p\nsteps: 5\nnb_epochs: 2\noptimizer: adamw\nlr: 1e-2\n"
    (tmp_path / "train.yaml").write_text(text, encoding, newline="\r\n")
    trainer = AdversarialTrainerFWAdapt.from_config(
        classifier_of(optimizer=None), tmp_path / "train.yaml"
    )
    trainer.fit(*arrays(20))
    assert (trainer.eps, trainer.budget) == (8 / 255, AdaptP(steps=5))
    assert [epoch.learning_rate for epoch in trainer.history] == [0.01, 0.01]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"epz": 0.1}, "unknown key 'epz'. Did you mean eps"),
        ({"eps": 8}, "8/255"),
        ({"eps": "8/0"}, "not a number"),
        ({"norm": 2, "eps": 0.5, "budget": "adapt-e"}, "needs the Linf norm"),
        ({"beta": 2}, "belongs to the objective trades"),
        ({"objective": "mart"}, "no objective"),
        ({"average": 1}, "Try 0.999"),
        ({"c": 0.5}, "at least 1"),
        ({"extra_share": 1}, "between 0 and 1"),
        ({"budget": "fixed", "low_steps": 2}, "low_steps means nothing"),
        ({"steps": 2.5}, "steps"),
        ({"lr": 0.5}, "has its own optimizer"),
    ],
)
def test_mistakes_in_a_config_are_named(config, message):
    with pytest.raises(ValueError, match=message):
        AdversarialTrainerFWAdapt.from_config(classifier_of(), config)


def test_the_sfw_optimizer_serves_an_art_classifier():
    classifier = classifier_of(
        optimizer=lambda weights, lr: fw_plugins.optim.SFW(weights, 0.02, radius=15)
    )
    x, y = arrays()
    classifier.fit(x, y.astype(np.float32), batch_size=50, nb_epochs=10)
    assert (classifier.predict(x).argmax(1) == y.argmax(1)).mean() > 0.8
    assert nn.utils.parameters_to_vector(classifier.model.parameters()).norm() <= 15.001


def test_the_call_of_madrys_trainer_sets_epochs_batches_and_steps():
    counter, (x, y) = Counter(networks.digits()), arrays(32)
    classifier = classifier_of(counter, clip_values=(0, 255), preprocessing=(0, 255))
    trainer = AdversarialTrainerFWAdapt(classifier, 2, 16, 8, 2, 2, 1, budget="fixed")
    trainer.fit(x * 255, y)
    assert counter.backwards == [16] * (3 * 2 * 2)
    assert AdversarialTrainerFWAdapt(classifier, nb_epochs=None, batch_size=None).eps == 8


@pytest.mark.parametrize(
    "call",
    [
        lambda fit, data, scheduler: fit(data, 2, scheduler),
        lambda fit, data, scheduler: fit(data, np.int64(2), scheduler=scheduler),
        lambda fit, data, scheduler: fit(data, None, 2, scheduler),
    ],
)
def test_fit_generator_takes_a_scheduler_in_each_of_arts_orders(call):
    classifier = classifier_of()
    trainer = AdversarialTrainerFWAdapt(classifier, max_iter=1, verbose=False)
    scheduler = torch.optim.lr_scheduler.StepLR(classifier.optimizer, 1, 0.5)
    call(trainer.fit_generator, NumpyDataGenerator(*arrays(16), batch_size=16), scheduler)
    assert [epoch.learning_rate for epoch in trainer.history] == [0.1, 0.05]


def test_a_setting_that_is_set_takes_effect_or_is_refused(tmp_path):
    counter = Counter(networks.digits())
    config = {"nb_epochs": 5, "steps": 4, "schedule": "cosine"}
    trainer = AdversarialTrainerFWAdapt.from_config(classifier_of(counter), config)
    trainer.nb_epochs, trainer.batch_size, trainer.budget, trainer.out = 1, 16, Fixed(1), tmp_path
    trainer.fit(*arrays(36))
    assert counter.backwards == [16, 16, 10, 10, 10, 10]
    assert (tmp_path / "last.pt").exists()
    for name in ("lr", "epochs", "steps", "scheduler"):
        with pytest.raises(ValueError, match=f"Setting {name}"):
            setattr(trainer, name, 1)
    with pytest.raises(ValueError, match="schedule"):
        trainer.fit(
            *arrays(36), scheduler=torch.optim.lr_scheduler.StepLR(trainer.classifier.optimizer, 1)
        )
    trainer.max_iter = 7
    with pytest.raises(ValueError, match="max_iter is 7"):
        trainer.fit(*arrays(36))


def torch_generator(x, y, batch_size):
    pairs = list(zip(x, y, strict=True))
    return PyTorchDataGenerator(
        torch.utils.data.DataLoader(pairs, batch_size, True), len(x), batch_size
    )


@pytest.mark.parametrize("kind", [NumpyDataGenerator, torch_generator])
def test_a_generator_resumes_on_its_own_data_alone(kind, tmp_path):
    def fitted(x, y, epochs):
        trainer = AdversarialTrainerFWAdapt(
            classifier_of(), max_iter=1, out=tmp_path, verbose=False
        )
        trainer.fit_generator(kind(x, y, batch_size=8), epochs)
        return len(trainer.history)

    x, y = arrays(16)
    assert [fitted(x, y, 1), fitted(x, y, 2)] == [1, 2]
    with pytest.raises(ValueError, match="training data"):
        fitted(x / 2, y, 3)


def test_a_config_with_todays_recipes_equals_the_plain_trainer(tmp_path):
    x, y = arrays(16)
    np.savez(tmp_path / "extra.npz", x=x[:1], y=[3])
    keys = {"eps": 0.1, "average": 0.9, "weight_perturbation": 0.01, "eps_ramp": 2}
    more = {"objective": "trades", "beta": 3, "extra_data": tmp_path / "extra.npz", "nb_epochs": 2}
    classifier, model = classifier_of(), classifier_of().model
    AdversarialTrainerFWAdapt.from_config(classifier, keys | more).fit(x, y)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain = fw_plugins.AdversarialTrainer(model, optimizer, objective=Trades(3), **keys)
    plain.fit([(x, y)], 2, extra_data=(x[:1], [3]), progress=False)
    torch.testing.assert_close(classifier.model.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="other clip_values"):
        AdversarialTrainerFWAdapt.from_config(classifier_of(clip_values=(0, 255)), more)


def test_a_random_defence_treats_an_example_and_its_clean_twin_alike():
    differences = []

    def objective(logits, clean_logits, y):
        differences.append((logits - clean_logits).abs().max().item())
        return logits[:, 0]

    classifier = classifier_of(preprocessing_defences=[Mixup(10)])
    AdversarialTrainerFWAdapt(classifier, eps=0, objective=objective).fit(*arrays(16), nb_epochs=1)
    assert differences == [pytest.approx(0, abs=1e-6)]


def test_a_key_of_adapt_e_chooses_that_budget():
    trainer = AdversarialTrainerFWAdapt.from_config(classifier_of(), {"low_steps": 2})
    assert trainer.budget == AdaptE(low_steps=2)


def test_a_regressor_trains_for_its_task():
    x, y = arrays(32)
    values, model = y.argmax(1).astype(np.float32), nn.Sequential(nn.Flatten(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    regressor = PyTorchRegressor(
        model, nn.MSELoss(), (1, 8, 8), optimizer, clip_values=(0, 1), device_type="cpu"
    )
    with pytest.raises(ValueError, match="needs a task"):
        AdversarialTrainerFWAdapt(regressor)
    task = fw_plugins.tasks.Regression(3.0)
    trainer = AdversarialTrainerFWAdapt(regressor, eps=0.01, task=task, verbose=False)
    trainer.fit(x, values, (x, values), 4, 2)
    assert trainer.history[-1].robust_accuracy > (values <= 3).mean()  # which 0 would get right
