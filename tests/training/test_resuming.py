"""A folder resumes its own run, however the data is drawn, and no other."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import networks
from fw_plugins import AdversarialTrainer, InputError
from fw_plugins.budgets import Fixed
from fw_plugins.training.history import Epoch, best_of

X, Y = torch.rand(16, 4, generator=torch.Generator().manual_seed(0)), torch.arange(16) % 2


class Augmented(Dataset):
    def __init__(self, x, y, draw=np.random.random):
        self.x, self.y, self.draw = x, y, draw

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] * self.draw(), int(self.y[row])


class Keyed(Augmented):
    def __getitem__(self, key):
        return super().__getitem__({str(row): row for row in range(16)}[key])


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ((self.x[row], self.y[row]) for row in torch.randperm(16))


LOADERS = {
    "tensors": lambda x, y: DataLoader(TensorDataset(x, y), 8, shuffle=True),
    "augmented": lambda x, y: DataLoader(Augmented(x, y), 8, shuffle=True),
    "workers": lambda x, y: DataLoader(Augmented(x, y), 8, shuffle=True, num_workers=1),
    "keys": lambda x, y: DataLoader(Keyed(x, y), 8, sampler=dict.fromkeys(map(str, range(16)))),
    "stream": lambda x, y: DataLoader(Stream(x, y), 8),
    "list": lambda x, y: list(zip(x.split(8), y.split(8), strict=True)),
}


def trainer_of(layer=nn.ReLU, schedule=None, sgd=None, **settings):
    torch.manual_seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), layer(), nn.Linear(4, 2))
    optimizer = SGD(model.parameters(), 0.1, 0.9, **sgd or {})
    scheduler = (schedule or (lambda optimizer: lr_scheduler.StepLR(optimizer, 1)))(optimizer)
    return AdversarialTrainer(model, optimizer, budget=Fixed(1), scheduler=scheduler, **settings)


def fitted(out, epochs, loader=None, validation=None, trainer=None, **settings):
    trainer = trainer or trainer_of(**settings)
    loader = LOADERS["tensors"](X, Y) if loader is None else loader
    trainer.fit(loader, epochs, validation=validation, out=out, progress=False)
    return trainer


@pytest.mark.parametrize("form", LOADERS)
def test_the_same_data_resumes_and_other_data_is_refused(form, tmp_path):
    load = LOADERS[form]
    fitted(tmp_path, 1, load(X, Y))
    one_changed = torch.cat([X[:-1], X[-1:] / 2])
    for x, y in [(one_changed, Y), (X, Y.flip(0))]:
        with pytest.raises(InputError, match="training data"):
            fitted(tmp_path, 2, load(x, y))
    resumed, whole = (fitted(out, 2, load(X, Y)).model.state_dict() for out in (tmp_path, None))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_augmentation_that_no_seed_fixes_leaves_the_labels_to_compare(tmp_path):
    def load(y):
        return DataLoader(Augmented(X, y, np.random.default_rng().random), 8)

    assert [len(fitted(tmp_path, epochs, load(Y)).history) for epochs in (1, 2)] == [1, 2]
    with pytest.raises(InputError, match="training data's labels"):
        fitted(tmp_path, 3, load(1 - Y))


def test_another_fold_of_the_same_data_set_is_refused(tmp_path):
    one, other = (
        DataLoader(TensorDataset(X, Y), 8, sampler=SubsetRandomSampler(range(first, first + 8)))
        for first in (0, 8)
    )
    fitted(tmp_path, 1, one)
    with pytest.raises(InputError, match="training data"):
        fitted(tmp_path, 2, other)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"validation": (X / 2, Y)}, "validation data"),
        ({"loader": DataLoader(TensorDataset(X, Y), 4, shuffle=True)}, "batch size"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "label_smoothing"),
        ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))}, "weight"),
        ({"schedule": lambda optimizer: lr_scheduler.StepLR(optimizer, 5)}, "step_size"),
        ({"sgd": {"nesterov": True}}, "nesterov"),
        ({"layer": nn.Tanh}, "layers"),
        ({"preprocess": torch.sqrt}, "preprocess"),
    ],
)
def test_other_settings_are_refused(other, named, tmp_path):
    same = {"validation": (X, Y), "loss": nn.CrossEntropyLoss()}
    fitted(tmp_path, 1, **same)
    with pytest.raises(InputError, match=named):
        fitted(tmp_path, 2, **same | other)


@pytest.mark.parametrize(
    "schedule",
    [None, lr_scheduler.ReduceLROnPlateau, lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 8)],
)
def test_the_same_objects_go_on_in_a_second_call(schedule, tmp_path):
    trainer = fitted(tmp_path, 1, schedule=schedule, accumulate=np.int64(1))
    assert len(fitted(tmp_path, 2, trainer=trainer).history) == 2


@pytest.mark.parametrize("validation", [None, (X, Y)])
def test_nothing_is_overwritten_when_the_last_checkpoint_is_lost_or_old(validation, tmp_path):
    fitted(tmp_path, 1, validation=validation)
    old = (tmp_path / "last.pt").read_bytes()
    fitted(tmp_path, 3, validation=validation)
    for spoil in (lambda path: path.write_bytes(old), Path.unlink):
        spoil(tmp_path / "last.pt")
        before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
        with pytest.raises(InputError, match=r"Restore last\.pt"):
            fitted(tmp_path, 4, validation=validation)
        assert before == {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}


def test_a_lost_best_checkpoint_comes_back_from_the_last(tmp_path):
    weights = fitted(tmp_path, 1, validation=(X, Y)).best_weights
    (tmp_path / "best.pt").unlink()
    fitted(tmp_path, 1, validation=(X, Y))
    torch.testing.assert_close(torch.load(tmp_path / "best.pt")["model"], weights)


@pytest.mark.parametrize("clean", [0.8, 0.5])
def test_a_collapsed_epoch_loses_a_tie(clean):
    sound, collapsed = (
        Epoch(number, loss, None, 1, 0, 0, clean_accuracy=accuracy, robust_accuracy=0.5)
        for number, loss, accuracy in [(1, 0.4, clean), (2, 0.69, 0.5)]
    )
    assert best_of([sound, collapsed]) is sound


STORED = Path(__file__).parents[1] / "stored"


def test_a_state_that_a_user_kept_from_an_earlier_release_loads():
    state = torch.load(STORED / "0.2.0" / "training" / "last.pt")
    del state["format_version"]
    trainer = AdversarialTrainer(networks.linear())
    trainer.load_state_dict(state)
    assert (len(trainer.history), trainer.steering.radius.share) == (2, 1)
