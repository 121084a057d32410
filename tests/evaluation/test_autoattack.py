"""The real AutoAttack beside the ensemble, against its own run and against a closed form."""

import pyautoattack
import pytest
import torch

import fw_plugins
from models import best_margin, linear_problem
from reference import Counted

EPS = 0.02
QUICK = {"effort": "quick", "progress": False}


@pytest.fixture(autouse=True)
def shortened(monkeypatch):
    """A robust sample would take 7,000 steps."""
    standard = pyautoattack.AutoAttack._set_version

    def set_version(attack, version):
        standard(attack, version)
        attack.square.n_queries = attack.fab.n_iter = 2
        attack.apgd.n_iter = attack.apgd_targeted.n_iter = 5

    monkeypatch.setattr(pyautoattack.AutoAttack, "_set_version", set_version)


def problem(classes):
    model, x, y = linear_problem(classes, count=12)
    robust = best_margin(model, x, y, EPS) < 0
    assert 0 < robust[:9].sum() < 9
    return model, x, y, robust


def test_both_counts_and_costs_over_several_chunks():
    model, x, y, robust = problem(4)
    counted = Counted(model)
    result = fw_plugins.evaluate(counted, (x, y), EPS, autoattack=9, chunk_size=4, **QUICK)
    compared = result.autoattack
    assert compared.robust.tolist() == compared.ours.tolist() == robust[:9].tolist()
    assert result.passes == counted.passes
    assert compared.passes == result.stages["autoattack"].passes
    assert 0 < compared.our_passes < result.passes - compared.passes
    assert f"AutoAttack left {int(robust[:9].sum())} unbroken" in str(result)


def test_its_examples_lower_a_figure_that_was_too_high(tmp_path, monkeypatch, without_pages):
    model, x, y, robust = problem(3)
    monkeypatch.setattr("fw_plugins.evaluation.chunk.ensemble", lambda *_, **__: (_ for _ in ()))
    idle = fw_plugins.run_evaluation(model, (x, y), tmp_path, EPS, **QUICK)
    assert not idle.broken.any()
    for count in (5, 99):
        fw_plugins.run_evaluation(model, (x, y), tmp_path, EPS, autoattack=count, **QUICK)
    result = fw_plugins.load_evaluation(tmp_path)
    assert torch.equal(result.robust, robust)
    assert (model(result.adversarial).argmax(1) != y)[~robust].all()
    missed = (idle.robust & ~robust).nonzero()[:, 0].tolist()
    assert (result.autoattack.only_autoattack_broke, result.autoattack.only_we_broke) == (
        missed,
        [],
    )
    assert "as far as it applies: apgd-ce, fab-t, square" in str(result.autoattack)


@pytest.mark.parametrize("setting", [{"targets": 0}, {"levels": 51}, {"bounds": None}])
def test_a_threat_that_it_does_not_know_is_refused(setting):
    model, x, y, _ = problem(3)
    with pytest.raises(ValueError, match=r"AutoAttack (knows|needs)"):
        fw_plugins.evaluate(model, (x, y), EPS, autoattack=2, **setting, **QUICK)
