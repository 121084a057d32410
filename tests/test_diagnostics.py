import pytest
import torch

import fw_plugins
from defences import DEFENCES, Defended
from models import best_margin, digits_problem, linear_problem
from reference import Case


def diagnose(model, x, y, eps, **settings):
    return fw_plugins.diagnose(
        model, (x, y), eps, **{"queries": 200, "progress": False, **settings}
    )


def test_a_linear_model_has_full_distortion_and_the_known_margins():
    model, x, y = linear_problem(count=40)
    found = diagnose(model, x, y, 0.02)
    optimum = best_margin(model, x, y, 0.02)
    torch.testing.assert_close(found.distortion, torch.ones(40))
    torch.testing.assert_close(found.white_box_margin, optimum)
    assert found.accuracy["random target, margin"] == pytest.approx(
        float((optimum <= 0).float().mean())
    )
    assert found.verdict.startswith("No sign")
    clean_loss = torch.nn.functional.cross_entropy(model(x[:1]), y[:1]).item()
    assert found.surfaces[0].loss[10, 10] == pytest.approx(clean_loss, rel=1e-4)
    assert (found.surfaces[0].loss[:, 10].diff() > 0).all()


def test_a_network_without_a_defence_is_not_called_masked():
    assert not diagnose(*digits_problem(40), 0.06).masked


@pytest.mark.parametrize(
    "defence", ["detached", "reversed_gradient", "decoy_gradient", "nan_gradient"]
)
def test_false_defences_are_called_masked(defence, tmp_path):
    model, x, y = digits_problem(40)
    found = diagnose(Defended(model, DEFENCES[defence]), x, y, 0.06)
    assert found.masked
    fw_plugins.write_diagnosis(found, tmp_path / "page.html", "<b>net")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;b&gt;net" in page
    assert "The gradients are masked" in page.split("Verdict")[1]


def test_it_tells_a_real_model_from_its_masked_twin(shared):
    for name, verdict in [("cifar_cnn", "No sign"), ("cifar_masked", "The gradients are masked")]:
        case = Case.load(name, 40)
        assert diagnose(case.model, case.x, case.y, case.eps).verdict.startswith(verdict)


def test_saturated_probabilities_are_not_cleared():
    model, x, y = digits_problem(20)
    found = diagnose(lambda v: (50 * model(v)).softmax(1), x, y, 0.06)
    assert "returns probabilities" in found.verdict
