"""A step through a relaxed model reads nothing back, and so can be replayed."""

import pytest
import torch
from torch import nn

from fw_plugins.bpda.detect import obstacles
from fw_plugins.bpda.guide import Guide, relax
from fw_plugins.bpda.searches import Crossings, RelaxedFrankWolfe
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.jobs import Submission
from fw_plugins.models.model import BLOCKING
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs


class RoundedNeighbours(nn.Module):
    def __init__(self):
        super().__init__()
        self.similarity = nn.Linear(12, 8)
        self.register_buffer("labels", torch.eye(2).repeat(4, 1))

    def forward(self, x):
        return self.labels[self.similarity((4 * x).round() - 2).topk(3).indices].sum(1)


def outcome_on(device, kind):
    torch.manual_seed(0)
    module, x, rows = RoundedNeighbours(), torch.rand(6, 12), torch.arange(6)
    labels = module(x).argmax(1)
    problem = Problem(Threat(norm="L2", eps=0.02).around(x, device), Misclassify(labels, 2))
    with EngineCache().engine_for(module.to(device), x, 6) as engine:
        model, points = engine.model, x.to(device)
        kinds = obstacles(model, points) & BLOCKING
        guide = Guide(model, model, kinds, relax(model, kinds, points))
        search = kind(steps=6, guide=guide.straightened() if kind is Crossings else guide)
        jobs = Jobs.of(search, "clean", rows, rows, 1 - labels)
        submission = engine.run(Submission(jobs, problem, Verifier.empty(problem)))
        return submission.outcome, engine.execution


@pytest.mark.parametrize("kind", [RelaxedFrankWolfe, Crossings])
def test_a_relaxed_step_is_replayed_and_gives_what_it_gives_on_a_cpu(device, kind):
    expected, _ = outcome_on(torch.device("cpu"), kind)
    found, execution = outcome_on(device, kind)
    assert execution.reason is None
    assert execution.replayed
    losses = found.measures.relaxed_loss, expected.measures.relaxed_loss
    torch.testing.assert_close(*losses, atol=1e-2, rtol=1e-2)
