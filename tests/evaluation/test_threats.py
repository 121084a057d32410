"""Each other threat on a linear model, against a linear program or a closed form."""

import json
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import fw_plugins
from models import DUAL, best_margin, distance, linear_problem


def evaluate(model, x, y, eps, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, progress=False, **settings)


@torch.no_grad()
def all_lead(model, sample, eps, pairs):
    """Whether one Linf move puts the first class of every pair above the second."""
    ahead, behind = map(list, zip(*pairs, strict=True))
    weight, logits = model[1].weight.double(), model(sample[None])[0].double()
    rows = np.c_[weight[behind] - weight[ahead], np.ones(len(ahead))]
    bounds = [(-eps, eps)] * weight.shape[1] + [(None, None)]
    cost = [0] * weight.shape[1] + [-1]
    return linprog(cost, rows, logits[ahead] - logits[behind], bounds=bounds).fun < 0


def assert_exact(result, breakable):
    assert 0.15 < np.mean(breakable) < 0.85
    assert (result.robust | ~result.counted).tolist() == [not flag for flag in breakable]
    assert result.findings == []


@pytest.mark.parametrize("each", [False, True])
def test_chosen_targets(each):
    model, x, y = linear_problem(6, count=50)
    targets = (y + 2) % 6 if each else torch.full_like(y, 1)
    result = evaluate(model, x, y, 0.03, targets=targets if each else 1, chunk_size=30)
    breakable = [
        t != label and all_lead(model, sample, 0.03, [(t, j) for j in range(6) if j != t])
        for sample, label, t in zip(x, y.tolist(), targets.tolist(), strict=True)
    ]
    assert_exact(result, breakable)
    assert torch.equal(result.counted, targets != y)
    assert torch.equal(model(result.adversarial).argmax(1)[result.broken], targets[result.broken])


def test_top_k():
    model, x, _ = linear_problem(7, count=50)
    y = model(x).topk(4).indices[torch.arange(50), torch.tensor([0, 0, 0, 1, 3]).repeat(10)]
    result = evaluate(model, x, y, 0.02, top_k=3)
    assert result.clean_accuracy == 0.8
    breakable = [
        any(
            all_lead(model, sample, 0.02, [(j, label) for j in subset])
            for subset in combinations(set(range(7)) - {label}, 3)
        )
        for sample, label in zip(x, y.tolist(), strict=True)
    ]
    assert_exact(result, breakable)


def test_a_reject_class():
    model, x, _ = linear_problem(4, count=60)
    y = model(x)[:, :3].argmax(1)
    result = evaluate(model, x, y, 0.015, reject=3)
    rejected = model(x).argmax(1) == 3
    assert torch.equal(result.correct, ~rejected)
    breakable = [
        any(all_lead(model, sample, 0.015, [(t, label), (t, 3)]) for t in {0, 1, 2} - {label})
        for sample, label in zip(x, y.tolist(), strict=True)
    ]
    assert_exact(result, (torch.tensor(breakable) | rejected).tolist())
    assert result.robust_accuracy > evaluate(model, x, y, 0.015, effort="quick").robust_accuracy


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.05), ("L1", 0.1)])
@pytest.mark.parametrize("form", ["feature", "channel", "patch of each sample"])
def test_a_scale(form, norm, eps):
    model, x, y = linear_problem(4, count=40)
    generator = torch.Generator().manual_seed(0)
    scale = each = 3 * torch.rand(3, 4, 4, generator=generator) * torch.eye(4).logical_not()
    if form == "channel":
        scale = torch.tensor([0.0, 1, 2])
        each = scale.view(3, 1, 1)
    elif form == "patch of each sample":
        scale = each = 2.0 * (torch.rand(40, 1, 4, 4, generator=generator) < 0.5)
    result = evaluate(model, x, y, eps, norm=norm, scale=scale, effort="quick", chunk_size=25)

    each, weight, logits = each.expand_as(x), model[1].weight, model(x)
    reach = ((weight - weight[y][:, None]) * each.flatten(1)[:, None]).norm(DUAL[norm], dim=2)
    leads = (logits - logits.gather(1, y[:, None]) + eps * reach).scatter(1, y[:, None], -1)
    assert_exact(result, (leads.amax(1) > 0).tolist())
    assert torch.equal(result.adversarial[each == 0], x[each == 0])


def test_a_union_of_norms():
    model, x, y = linear_problem(6, count=200)
    radii = {"L1": 0.14, "Linf": 0.009, "L2": 0.05}
    breakable = torch.stack(
        [best_margin(model, x, y, eps, norm) > 0 for norm, eps in radii.items()]
    )
    assert breakable.any(0).sum() > breakable.sum(1).max()
    result = evaluate(model, x, y, radii)
    assert_exact(result, breakable.any(0).tolist())
    fits = [distance(result.adversarial, x, norm) <= eps * 1.0001 for norm, eps in radii.items()]
    assert torch.stack(fits).any(0).all()
    assert all(norm in str(result) for norm in radii)


def test_a_curve_under_another_goal():
    model, x, y = linear_problem(5, count=20)
    found = evaluate(model, x, y, [0.02, 0.04], targets=0, effort="quick")
    for eps, accuracy in found.curve.items():
        assert accuracy == evaluate(model, x, y, eps, targets=0, effort="quick").robust_accuracy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 4}, "4 classes"),
        ({"top_k": 2, "reject": 0}, "neither"),
        ({"targets": [0, 1]}, "2 targets for 24"),
        ({"targets": 7}, "classes are 0 to 3"),
        ({"targets": 1, "reject": 1}, "reject class"),
        ({"scale": -1.0}, "not negative"),
        ({"scale": torch.ones(5)}, "does not broadcast"),
        ({"scale": torch.rand(24, 3, 4, 4)}, "only in which features are 0"),
        ({"eps": {"Linf": 0.1, "L3": 1}}, "'Linf', 'L2', 'L1'"),
        ({"eps": {"Linf": [0.1, 0.2]}}, "one radius"),
        ({"top_k": 2, "effort": "reference"}, "AutoAttack"),
        ({"reject": 0, "baselines": True}, "baselines"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(fw_plugins.InputError, match=message):
        evaluate(*linear_problem(4), **{"eps": 0.01, **settings})


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        ("--eps 0.1 --top-k 2", {"eps": 0.1, "top_k": 2}, "out of the top 2"),
        (
            "--eps 0.1 --targets targets.npy",
            {"eps": 0.1, "targets": np.arange(12) % 3},
            "own target",
        ),
        ("--eps 0.1 --scale scale.npy", {"eps": 0.1, "scale": np.eye(8)}, "scale"),
        ("--eps Linf=2/255,L2=0.1", {"eps": {"Linf": 2 / 255, "L2": 0.1}}, "L2"),
    ],
)
def test_the_command_stores_resumes_and_names_the_threat(command, tmp_path, flags, settings, words):
    model, x, y = linear_problem(10, shape=(1, 8, 8), count=12)
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", x=x, y=y)
    np.save("targets.npy", np.arange(12) % 3)
    np.save("scale.npy", np.eye(8))
    line = "evaluate --model networks:linear --weights weights.pt --data data.npz --out run"
    line = [*line.split(), "--effort", "quick"]
    assert [command(*line, *flags.split())[0] for _ in range(2)] == [0, 0]
    expected = evaluate(model, x, y, effort="quick", **settings)
    assert torch.equal(fw_plugins.load_evaluation("run").robust, expected.robust)
    assert words in json.loads((tmp_path / "run" / "report.json").read_text())["threat"]
    assert words in (tmp_path / "run" / "report.html").read_text()
    assert command(*line, "--eps", "0.1")[0] == 2
