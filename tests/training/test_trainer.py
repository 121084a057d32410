import copy
import signal

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins
import networks
import processes
from fw_plugins import AdversarialTrainer
from fw_plugins.budgets import Fixed
from models import Counter, best_margin, digits_problem, distance, linear_problem


def fresh(build=networks.digits):
    torch.manual_seed(0)
    model = build()
    return model, SGD(model.parameters(), 0.1, momentum=0.9)


def loader(count=64, size=16):
    return DataLoader(TensorDataset(*digits_problem(count)[1:]), size, shuffle=True)


def assert_equal_weights(one, other, **tolerance):
    torch.testing.assert_close(dict(one), dict(other), **(tolerance or {"rtol": 0, "atol": 0}))


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.05), ("L2", 0.2), ("L1", 0.25)])
def test_a_batch_costs_exactly_k_gradients_and_solves_a_linear_model(norm, eps):
    model, x, y = linear_problem()
    counter = Counter(model)
    examples = AdversarialTrainer(counter, eps=eps, norm=norm, budget=Fixed(4)).perturb(x, y)
    assert counter.backwards == [len(x)] * 4
    assert distance(examples, x, norm).max() <= eps * 1.0001
    torch.testing.assert_close(
        best_margin(model, examples, y, 0), best_margin(model, x, y, eps, norm)
    )


def test_the_papers_adaptive_budgets_need_linf():
    with pytest.raises(ValueError, match=r'needs the Linf norm\. For L2, use the budget "auto"'):
        AdversarialTrainer(networks.digits(), eps=0.5, norm="L2", budget="adapt-e")


def test_training_makes_a_model_robust_and_records_each_epoch(tmp_path):
    train, test = (fw_plugins.load_data("digits", split=split) for split in ("train", "test"))
    accuracy = {}
    for eps in (0.0, 0.12):
        model, optimizer = fresh()
        counter = Counter(model)
        trainer = AdversarialTrainer(counter, optimizer, eps=eps, budget="adapt-e")
        history = trainer.fit(DataLoader(train, 64, shuffle=True), 8, progress=False)
        assert 2 * sum(counter.backwards) == sum(epoch.passes for epoch in history)
        accuracy[eps] = fw_plugins.evaluate(model, test, 0.12, effort="quick", progress=False)
    assert accuracy[0.12].robust_accuracy > accuracy[0.0].robust_accuracy + 0.1
    assert history[0].attack_steps == 10 > history[-1].attack_steps


def test_the_best_and_the_last_checkpoint_are_kept(tmp_path):
    model, optimizer = fresh()
    ruin = lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 if epoch < 3 else 100)
    trainer = AdversarialTrainer(model, optimizer, eps=0.02, scheduler=ruin)
    held_out = digits_problem(100)[1:]
    history = trainer.fit(loader(), 4, validation=held_out, out=tmp_path, progress=False)
    best, last = (torch.load(tmp_path / name, weights_only=True) for name in ("best.pt", "last.pt"))
    assert_equal_weights(last["model"], model.state_dict())
    model.load_state_dict(best["model"])
    found = fw_plugins.evaluate(model, held_out, 0.02, effort="quick", progress=False)
    assert (
        found.robust_accuracy
        == max(e.robust_accuracy for e in history)
        > history[-1].robust_accuracy
    )
    assert fw_plugins.write_report(tmp_path)["robust_accuracy"] == found.robust_accuracy


def test_frozen_layers_stay_frozen_and_batchnorm_moves_once_per_batch():
    model = nn.Sequential(nn.Flatten(), *(nn.BatchNorm1d(64) for _ in range(3)), nn.Linear(64, 10))
    model[1].requires_grad_(False)
    model[2].eval()
    before = copy.deepcopy(model)
    AdversarialTrainer(model, SGD(model.parameters(), 0.1), eps=0.1).fit(
        loader(), 2, progress=False
    )
    assert_equal_weights(model[1].state_dict(), before[1].state_dict())
    assert [int(layer.num_batches_tracked) for layer in model[1:4]] == [0, 0, 8]
    assert [layer.training for layer in model[1:4]] == [True, False, True]


def test_a_step_equals_the_users_own_update_with_their_loss_and_soft_labels():
    _, x, y = digits_problem(16)
    soft, loss = 0.8 * torch.eye(10)[y] + 0.02, nn.CrossEntropyLoss(torch.arange(1.0, 11))
    model, optimizer = fresh()
    AdversarialTrainer(model, optimizer, eps=0.1, loss=loss).step(x, soft)
    own, optimizer = fresh()
    loss(own(AdversarialTrainer(own, eps=0.1).perturb(x, soft)), soft).backward()
    optimizer.step()
    assert_equal_weights(model.state_dict(), own.state_dict())


def test_accumulated_batches_equal_one_large_batch():
    _, x, y = digits_problem(30)
    large, optimizer = fresh()
    AdversarialTrainer(large, optimizer, eps=0.1, budget="fixed").step(x, y)
    small, optimizer = fresh()
    trainer = AdversarialTrainer(small, optimizer, eps=0.1, budget="fixed", accumulate=4)
    trainer.fit(list(zip(x.split(12), y.split(12), strict=True)), 1, progress=False)
    assert_equal_weights(small.state_dict(), large.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_mixed_precision(precision, dtype):
    model, optimizer = fresh()
    seen = []
    model[1].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    trainer = AdversarialTrainer(model, optimizer, eps=0.05, precision=precision)
    history = trainer.fit(loader(), 5, progress=False)
    calls = 4 * (round(history[-1].attack_steps) + 1)
    assert seen[-calls:] == [dtype] * calls
    assert history[-1].loss < history[0].loss - 0.1
    assert model[1].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1), 2),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 8), 8),
        (lr_scheduler.ReduceLROnPlateau, 2),
    ],
)
def test_each_scheduler_is_stepped_at_its_own_pace(build, steps):
    model, optimizer = fresh()
    scheduler = build(optimizer)
    AdversarialTrainer(model, optimizer, eps=0.1, scheduler=scheduler).fit(
        loader(), 2, progress=False
    )
    assert scheduler.last_epoch == steps


def test_a_nan_loss_stops_the_run_with_the_checkpoint_intact(tmp_path):
    model, optimizer = fresh()
    factors = iter([1.0] * 6 + [torch.nan])

    def loss(output, y):
        return nn.functional.cross_entropy(output, y) * next(factors)

    with pytest.raises(fw_plugins.DivergedError, match="Lower the learning rate"):
        AdversarialTrainer(model, optimizer, eps=0.1, loss=loss).fit(
            loader(), 3, out=tmp_path, progress=False
        )
    last = torch.load(tmp_path / "last.pt", weights_only=True)
    assert len(last["history"]) == 1
    assert all(weight.isfinite().all() for weight in [*last["model"].values(), *model.parameters()])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x - 0.5, y), "normalization"),
        (lambda x, y: ((x * 255).byte(), y), "uint8"),
        (lambda x, y: (x, y - 1), "label -1"),
        (lambda x, y: (x, y[1:]), "labels"),
        (lambda x, y: (x / x.mean() * torch.nan, y), "NaN"),
    ],
)
def test_mistakes_in_a_batch_change_no_weight(spoil, message):
    model, optimizer = fresh()
    with pytest.raises((ValueError, TypeError), match=message):
        AdversarialTrainer(model, optimizer, eps=0.1).step(*spoil(*digits_problem(30)[1:]))
    assert_equal_weights(model.state_dict(), fresh()[0].state_dict())


@pytest.mark.usefixtures("without_pictures")
def test_sigkill_and_resume_equal_an_unbroken_run(command, one_thread):
    flags = "train --model networks:stateful --data digits --n 300 --eps 0.05 --epochs 4"
    flags += " --batch-size 32 --schedule cosine --augment crop --device cpu --out"
    assert command(*flags.split(), "whole")[0] == 0
    killed = processes.run("-m", "fw_plugins", *flags.split(), "broken", KILL_AT="300")
    assert killed.returncode == -signal.SIGKILL
    assert 1 <= len(torch.load("broken/last.pt", weights_only=True)["history"]) < 4
    assert command(*flags.split(), "broken")[0] == 0
    for name in ("last.pt", "best.pt"):
        broken, whole = (
            torch.load(f"{run}/{name}", weights_only=True) for run in ("broken", "whole")
        )
        assert_equal_weights(broken["model"], whole["model"])
    code, _, error = command(*flags.split(), "broken", "--lr", "0.2")
    assert code == 2
    assert "and is now {'lr': 0.2" in error


def test_two_ranks_keep_equal_weights_and_equal_step_counts(tmp_path):
    done = processes.run(processes.SUPPORT / "two_ranks.py", tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in (0, 1))
    assert_equal_weights(first["weights"], second["weights"])
    assert first["steps"] == second["steps"]
    assert set(first["steps"]) == {10, 3}
    assert first["alone"] != second["alone"]
    assert (tmp_path / "command/report.html").exists()
    for other in (first["resumed"], second["resumed"], second["whole"]):
        assert_equal_weights(first["whole"], other)


@pytest.mark.parametrize("spoil", [lambda x, y: (x * 255, y), lambda x, y: (x, y + 5)])
def test_a_later_bad_batch_is_named_by_the_end_of_the_epoch(spoil):
    model, x, y = digits_problem(30)
    trainer = AdversarialTrainer(model, eps=0.1)
    for batch in [(x, y), spoil(x, y), (x, y)]:
        trainer.perturb(*batch)
    with pytest.raises(ValueError, match="A recent batch"):
        trainer.end_epoch()


def test_fit_resumes_a_samplers_generator_and_refuses_other_settings(tmp_path):
    def fitted(out, epochs, lr=0.1):
        model, data = fresh()[0], TensorDataset(*digits_problem(32)[1:])
        order = torch.utils.data.RandomSampler(data, generator=torch.Generator().manual_seed(1))
        batches = DataLoader(
            data, batch_sampler=fw_plugins.optim.GrowingBatchSampler(order, 4, 2, 1)
        )
        trainer = AdversarialTrainer(model, SGD(model.parameters(), lr), eps=0.1)
        trainer.fit(batches, epochs, out=tmp_path / out, progress=False)
        return model.state_dict()

    fitted("broken", 1)
    assert_equal_weights(fitted("broken", 3), fitted("whole", 3))
    with pytest.raises(ValueError, match="optimizer settings was"):
        fitted("broken", 4, lr=0.01)
