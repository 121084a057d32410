"""Each obstacle around a linear model, whose closed form then gives the truth."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fw_plugins
from defences import DEFENCES, Defended
from fw_plugins.bpda.detect import obstacles
from fw_plugins.bpda.intercept import Surrogate
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.jobs import Submission
from fw_plugins.models.probe import probe
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs
from models import Then, best_margin, digits_problem, linear_problem

EPS = 0.02


def evaluate(model, x, y, eps=EPS, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, progress=False, **settings)


def thermometer(v):
    return (v[..., None] > torch.linspace(0, 1, 1001)).float().sum(-1) / 1000 - 0.0005


def staircase(v):
    steps = torch.linspace(0, 1, 1001)
    return (((v[..., None] - steps) * 1e7).tanh() / 2 + 0.5).sum(-1) / 1000 - 0.0005


def without_grad(v):
    with torch.no_grad():
        return v * 1


BEFORE = {
    "round": (lambda v: (v * 4000).round() / 4000, "rounding"),
    "floor in place": (lambda v: v.mul_(4000).add_(0.5).floor_().div_(4000), "rounding"),
    "floor division": (lambda v: (v // 0.0002) * 0.0002, "rounding"),
    "cast": (lambda v: (v * 8000).to(torch.int32).float() / 8000, "rounding"),
    "remainder": (lambda v: v - v % 0.0002, "rounding"),
    "thresholds": (thermometer, "threshold"),
    "sign": (
        lambda v: (v[..., None] - torch.linspace(0, 1, 1001)).sign().mean(-1) / 2 + 0.5,
        "sign",
    ),
    "tanh": (staircase, "before the first layer"),
    "numpy": (lambda v: torch.from_numpy(np.round(v.detach().numpy(), 4)), "NumPy"),
    "no_grad": (without_grad, "no_grad"),
    "sqrt": (lambda v: v + (0 * v).sqrt(), "square root"),
}


@pytest.mark.parametrize("name", BEFORE)
def test_the_obstacle_is_seen_through_cheaply_and_named(name):
    model, x, y = linear_problem(4, count=30)
    before, words = BEFORE[name]
    result = evaluate(Then(model, before=before), x, y, effort="quick")
    optimum = best_margin(model, x, y, EPS)
    assert not result.robust[optimum > 0.03].any()
    assert result.robust[optimum < -0.03].all()
    stages = [result.stages.get(name) for name in ("surrogate gradient", "relaxed model")]
    assert sum(stage.broken for stage in stages if stage) >= 0.8 * (optimum > 0).sum() > 3
    assert words in result.findings[-1]


@pytest.mark.parametrize(
    ("defence", "kinds"),
    [
        ("anti_adversary", {"head", "detach"}),
        ("top_score_only", {"head"}),
        ("hand_written", {"preprocessing"}),
    ],
)
def test_skipping_both_ends_of_a_defence_gives_the_bare_models_gradient(defence, kinds):
    model, x, _ = digits_problem(6)
    x = (x * 255).round() / 255
    defended = probe(Defended(model, DEFENCES[defence]), x, 6)
    surrogate = Surrogate(frozenset(kinds), torch.zeros(6))
    assert kinds <= obstacles(defended, x)
    torch.testing.assert_close(
        defended.gradients(x, lambda logits: logits[:, :1], surrogate)[1],
        probe(model, x, 6).gradients(x, lambda logits: logits[:, :1])[1],
    )


def test_a_model_that_adapts_with_an_optimizer_is_attacked_before_it_does():
    def adapted(model, x):
        move = torch.zeros_like(x, requires_grad=True)
        optimizer = torch.optim.SGD([move], 0.01)
        with torch.enable_grad():
            (-model(x.detach() + move).log_softmax(1).amax(1).sum()).backward(inputs=[move])
        optimizer.step()
        return model(x + move.detach())

    model, x, _ = digits_problem(6)
    assert obstacles(probe(Defended(model, adapted), x, 6), x) == {"head", "detach"}


def test_preprocessing_is_an_obstacle_only_where_it_turns_the_gradient():
    model, x, y = linear_problem(10, count=40)
    scaled = Then(model, before=lambda v: (v - 0.5) / torch.tensor([1.0, 2, 3]).view(3, 1, 1))
    assert not obstacles(probe(scaled, x, 40), x)
    # Slow enough that a short move is forecast well, and so no gradient seems suspect.
    result = evaluate(Then(model, before=lambda v: v + 0.002 * (2000 * v).sin()), x, y)
    assert not result.robust[best_margin(model, x, y, EPS - 0.002) > 0].any()
    assert "before the first layer" in result.findings[-1]


def test_a_gradient_that_smoothing_has_damped_rules_out_no_class_in_reach():
    def idle_rectifiers(v):
        for _ in range(5):  # the large dead units widen the smoothing, which halves the slope
            v = torch.cat([v, torch.full_like(v, -100)], 1).relu()[:, :3]
        return v

    model, x, y = linear_problem(2, count=30)
    problem = Problem(Threat(eps=EPS).around(x, x.device), Misclassify(y, 2))
    search, rows = FrankWolfe(steps=16, surrogates=frozenset({"relu"})), problem.samples
    jobs = Jobs.of(search, "clean", rows, rows, 1 - y, torch.full((30,), 2.0))
    engine = Engine(probe(Then(model, before=idle_rectifiers), x, 30))
    found = engine.run(Submission(jobs, problem, Verifier.empty(problem))).outcome
    assert torch.equal(found.fooled, best_margin(model, x, y, EPS) > 0)
    assert found.steps[~found.fooled].median() == 2


def winners(z):
    values, places = z.topk(20, dim=1)
    return torch.zeros_like(z).scatter(1, places, values)


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.ReLU(inplace=True), nn.LeakyReLU(), nn.ReLU6(), nn.Tanh(), nn.Softmax(1), winners),
        lambda z: checkpoint(lambda v: v.relu() * 2, z, use_reentrant=False),
        lambda z: z * torch.zeros_like(z).bool().scatter_(1, z.topk(20).indices, True),
        lambda z: z * (z >= z.detach().topk(20).values[:, -1:]),
        lambda z: torch.where(z > 0, z, z / 3).clamp(-1, 1),
        lambda z: z - z.max(1, keepdim=True).values.maximum(z.amax(1, True) / 2),
        lambda z: functional.max_pool2d(z.view(-1, 3, 4, 4), 3, 1, 1).flatten(1),
    ],
)
def test_a_surrogate_changes_the_gradient_and_never_the_scores(layer):
    model, x, _ = digits_problem(6)
    module = nn.Sequential(*model[:2], Then(nn.Identity(), layer), model[3])
    known = probe(module, x, 6)
    surrogate = Surrogate(obstacles(known, x), torch.full((6,), 0.2))
    (plain, [gradient]), (smooth, [other]) = (
        known.gradients(x, lambda logits: logits[:, :1], way) for way in (None, surrogate)
    )
    assert torch.equal(plain.logits, smooth.logits)
    assert not torch.allclose(gradient, other)
    assert torch.cosine_similarity(gradient.flatten(), other.flatten(), 0) > 0.2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_static", [False, True])
def test_int8_layers_are_attacked_through_their_float_twins(is_static):
    from torch.ao import quantization

    model, x, y = digits_problem(30)
    truth = evaluate(model, x, y, 0.1, effort="quick").robust.sum()
    if is_static:
        model = quantization.QuantWrapper(model)
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        quantization.prepare(model, inplace=True)(x)
    int8 = (quantization.convert if is_static else quantization.quantize_dynamic)(model)
    result = evaluate(int8, x, y, 0.1, effort="quick")
    assert result.robust.sum() <= truth + 1
    assert result.stages["surrogate gradient"].broken > 5
    assert "int8" in result.findings[-1]


def test_an_exported_model_is_intercepted_too():
    model, x, y = linear_problem(4, count=30)
    shapes = [{0: torch.export.Dim("batch")}]
    rounding = Then(model, before=BEFORE["round"][0])
    exported = torch.export.export(rounding, (x,), dynamic_shapes=shapes).module()
    result = evaluate(exported, x, y, effort="quick")
    assert torch.equal(result.robust, best_margin(model, x, y, EPS) <= 0)
    assert "rounding" in result.findings[-1]


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_falls_to_the_searches_without_gradients():
    model, x, y = linear_problem(4, count=30)
    scripted = torch.jit.freeze(torch.jit.trace(Then(model, before=BEFORE["round"][0]).eval(), x))
    result = evaluate(scripted, x, y)
    assert torch.equal(result.robust, best_margin(model, x, y, EPS) <= 0)
    assert result.stages["finite differences"].broken > 3


@pytest.mark.parametrize("kind", [fw_plugins.SFW, fw_plugins.ASFW])
@pytest.mark.parametrize("name", ["round", "cast", "thresholds"])
def test_the_attacks_use_a_surrogate_where_the_gradient_is_zero(kind, name):
    model, x, y = linear_problem()
    with pytest.warns(fw_plugins.GradientWarning, match="surrogate"):
        result = kind(eps=EPS, steps=10)(Then(model, before=BEFORE[name][0]), x, y)
    assert result.success[best_margin(model, x, y, EPS) > 0.03].all()
