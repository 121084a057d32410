import pytest
import torch
import torchattacks
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fw_plugins
from fw_plugins.evaluation.result.confidence import wilson_interval
from models import Counter, Then, best_margin, digits_problem, distance, linear_problem
from reference import Case, zoo


def evaluate(model, data, eps, *arguments, **settings):
    return fw_plugins.evaluate(model, data, eps, *arguments, progress=False, **settings)


@pytest.mark.parametrize("effort", ["quick", "standard"])
@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.06), ("L1", 0.15)])
def test_exactly_the_breakable_samples_of_a_linear_model_fall(effort, classes, norm, eps):
    model, x, y = linear_problem(classes, count=100)
    result = evaluate(model, (x, y), eps, norm, effort)
    assert torch.equal(result.robust, best_margin(model, x, y, eps, norm) <= 0)
    assert 0 < result.robust_accuracy < result.clean_accuracy == 1
    assert result.findings == []


def test_the_result_is_true_to_the_model_and_counts_every_pass():
    model, x, y = digits_problem(120)
    counter = Counter(model)
    result = evaluate(counter, (x, y), 0.08)
    assert result.passes == counter.passes
    assert distance(result.adversarial, x).max() <= 0.08 * 1.00001
    assert torch.equal(model(result.adversarial).argmax(1) == y, result.robust)
    assert torch.equal(model(x).argmax(1) == y, result.correct)
    assert torch.equal(result.margin <= 0, result.robust)
    assert set(result.status) == {"misclassified", "broken", "robust"}
    for stage, cost in result.stages.items():
        assert result.broken_by.count(stage) == cost.broken
    assert f"{result.robust_accuracy:.2%}" in str(result)


def test_the_interval_agrees_with_scipy():
    from scipy.stats import binomtest

    for successes, count in [(0, 10), (7, 20), (500, 500)]:
        expected = binomtest(successes, count).proportion_ci(method="wilson")
        assert wilson_interval(successes, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_a_list_of_radii_gives_the_exact_curve_and_the_smallest_examples():
    model, x, y = linear_problem(5, count=80)
    radii = [0.02, 0.0, 0.005, 0.01]
    result = evaluate(model, (x, y), radii)
    assert list(result.curve) == sorted(radii)
    for eps, accuracy in result.curve.items():
        can_fall = best_margin(model, x, y, eps) > 0
        assert accuracy == pytest.approx(1 - float(can_fall.float().mean()))
        assert (distance(result.adversarial, x)[can_fall] <= eps * 1.0001).all()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.fixture(scope="module")
def examples_from_tensors():
    model, x, y = digits_problem(50)
    return evaluate(model, (x, y), 0.08, effort="quick", chunk_size=20).adversarial


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy(), y.numpy()),
        TensorDataset,
        lambda x, y: DataLoader(TensorDataset(x, y), 7),
        lambda x, y: Stream(TensorDataset(x, y)),
        lambda x, y: zip(x.split(33), y.split(33), strict=True),
    ],
)
def test_every_form_of_data_gives_the_same_examples(form, examples_from_tensors):
    model, x, y = digits_problem(50)
    found = evaluate(model, form(x, y), 0.08, effort="quick", chunk_size=20)
    assert torch.equal(found.adversarial, examples_from_tensors)


def test_a_loader_that_would_lose_samples_is_refused():
    model, x, y = digits_problem(50)
    with pytest.raises(ValueError, match="drop_last=False"):
        evaluate(model, DataLoader(TensorDataset(x, y), 7, drop_last=True), 0.1)


def test_declared_normalisation_and_other_bounds():
    model, x, y = linear_problem(4, count=60)
    expected = best_margin(model, x, y, 0.01) <= 0
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.1])
    normalised = Then(model, before=lambda v: v * std[:, None, None] + mean[:, None, None])
    inputs = (x - mean[:, None, None]) / std[:, None, None]
    assert torch.equal(
        evaluate(normalised, (inputs, y), 0.01, normalization=(mean, std)).robust, expected
    )
    in_bytes = Then(model, before=lambda v: v / 255)
    assert torch.equal(evaluate(in_bytes, (x * 255, y), 2.55, bounds=(0, 255)).robust, expected)


def test_a_thousand_classes_cost_no_more_than_ten():
    def passes(classes):
        model, x, y = linear_problem(classes, count=200)
        result = evaluate(model, (x, y), 0.001)
        assert torch.equal(result.robust, best_margin(model, x, y, 0.001) <= 0)
        return result.passes

    assert passes(1000) <= 1.25 * passes(10)


def test_members_get_the_survivors_and_are_not_believed():
    model, x, y = digits_problem()
    seen = []

    def cheat(inputs, labels):
        seen.append(len(inputs))
        return 1 - inputs

    alone = evaluate(model, (x, y), 0.05)
    result = evaluate(
        model,
        (x, y),
        0.05,
        members=[cheat, torchattacks.PGD(model, 0.05), fw_plugins.SFW(eps=0.05)],
    )
    assert seen == [int(alone.robust.sum())]
    assert torch.equal(result.robust, alone.robust)
    assert result.stages["PGD"].passes == 21 * seen[0]


def test_a_member_can_break_what_no_search_finds():
    model, x, y = linear_problem(count=8)
    key = 0.001 * torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(1)).sign()

    def trapdoor(v):
        is_key = ((v[:, None] - x - key).flatten(2).abs().amax(2) < 1e-5).any(1)
        return model(v) * (1 - 2 * is_key.float())[:, None]

    result = evaluate(trapdoor, (x, y), 0.002, members=[lambda inputs, labels: inputs + key])
    assert result.robust_accuracy == 0
    assert "<lambda>" in result.broken_by


def test_reference_effort_gives_the_survivors_to_autoattack():
    model, x, y = linear_problem(3, count=6)
    result = evaluate(model, (x, y), 0.01, effort="reference")
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)
    assert result.stages["autoattack"].passes > 5000 * result.robust.sum() > 0
    with pytest.raises(ValueError, match='Use effort="standard"'):
        evaluate(model, (x.flatten(1), y), 0.01, effort="reference")


def test_running_out_of_memory_halves_the_batch():
    model, x, y = digits_problem()

    def cramped(v):
        if len(v) > 16:
            raise torch.OutOfMemoryError
        return v

    found = evaluate(Then(model, before=cramped), (x, y), 0.08)
    assert torch.equal(found.adversarial, evaluate(model, (x, y), 0.08, batch_size=16).adversarial)


@pytest.mark.parametrize("name", ["cifar_cnn", "cifar_l2", "cifar_resnet"])
def test_no_more_are_unbroken_than_after_the_stored_autoattack_run(name, shared):
    case = Case.load(name)
    counted = zoo().Counted(case.model)
    result = evaluate(counted, (case.x, case.y), case.eps, case.norm)
    assert case.unbroken(result.adversarial) <= case.stored_unbroken()
    assert 50 * counted.passes <= case.stored_passes()
    assert result.findings == []
