"""Whatever happened in a folder, it answers as a new folder would, or refuses with a cause."""

import random
import re

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.runs import resume
from models import Fragile, best_margin, linear_problem

CAUSES = "samples was|data was|weights was|effort was|seed was|other answers"
RADII = [0.005, 0.01, 0.02, 0.03]

pytestmark = [
    pytest.mark.usefixtures("without_pages"),
    pytest.mark.filterwarnings("ignore:The run in"),
]


class Gated(nn.Module):
    """A linear model that swaps its classes when an input moves beyond ``reach`` from the data.

    The reach is no weight, and no stored answer need show it, as with a refitted tree.
    """

    def __init__(self, linear, x, reach):
        super().__init__()
        self.linear, self.x, self.reach = linear, x, reach

    def forward(self, inputs):
        moved = (inputs.flatten(1)[:, None] - self.x.flatten(1)).abs().amax(2).amin(1)
        logits = self.linear(inputs)
        return torch.where(moved[:, None] > self.reach, logits.flip(1), logits)


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_runs_growths_stops_and_other_models(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    draw = random.Random(seed)
    linear, x, y = linear_problem(shape=(48,), count=12)
    retrained = linear_problem(shape=(48,))[0]
    retrained[1].bias.data[0] += 0.3
    other_tail = [*range(6), *range(11, 5, -1)]
    call = {"linear": linear, "reach": 1.0, "rows": range(12), "count": 4, "effort": "quick"}
    changes = [
        *({"count": count} for count in (4, 6, 7, 9)),
        *({"reach": reach} for reach in (1.0, 0.025)),
        *({"effort": effort} for effort in ("quick", "standard")),
        {"rows": other_tail},
        {"linear": retrained},
        {},
    ]
    finished, answered = None, 0
    for _ in range(7):
        asked = call | draw.choice(changes)
        rows = list(asked["rows"])[: asked["count"]]
        radii = sorted(draw.sample(RADII, draw.choice([1, 2])))
        model = Fragile(Gated(asked["linear"], x, asked["reach"]))
        model.stop_at = draw.choice([None, None, draw.randrange(10, 50)])
        settings = {"effort": asked["effort"], "chunk_size": 5, "progress": False}
        try:
            result = fw_plugins.run_evaluation(
                model, (x[rows], y[rows]), tmp_path, radii, **settings
            )
        except (KeyboardInterrupt, fw_plugins.InputError) as error:
            assert isinstance(error, KeyboardInterrupt) or re.search(CAUSES, str(error))  # noqa: PT017
            if finished is not None:
                assert fw_plugins.load_evaluation(tmp_path).table() == finished
            continue
        for eps in radii:
            unbroken = best_margin(asked["linear"], x[rows], y[rows], eps) < 0
            assert torch.equal(result.robust_at(eps), unbroken & (eps <= asked["reach"]))
        call, finished, answered = asked, fw_plugins.load_evaluation(tmp_path).table(), answered + 1
    assert answered
