"""Whatever happened in a folder, it answers as a new folder would, or refuses with a cause."""

import itertools
import random
import re

import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import fw_plugins
from fw_plugins.runs import resume
from models import best_margin, linear_problem

CAUSES = "samples was|data was|weights was|effort was|other answers"
RADII = [0.005, 0.01, 0.02, 0.03]
CHANGES = [
    *({"count": count} for count in (3, 5, 6)),
    *({"effort": effort} for effort in ("quick", "standard")),
    *({"version": version} for version in (0, 1, 1)),
    {"rows": [0, 1, 2, 5, 4, 3]},
    {},
]

pytestmark = [
    pytest.mark.usefixtures("without_pages"),
    pytest.mark.filterwarnings("ignore:The run in"),
]


def network(version):
    """Returns a model, its data, and the true verdicts at a radius."""
    model, x, y = linear_problem(shape=(48,), count=6)
    model[1].bias.data[0] += 0.3 * version
    return model, x, y, lambda eps: best_margin(model, x, y, eps) < 0


def tree(version):
    """The refitted tree has no weights, and agrees with the first on all that a folder stores."""
    edge = 0.5 - 0.012 * version
    model = DecisionTreeClassifier().fit([[edge - 0.1], [edge + 0.1]], [0, 1])
    x = torch.tensor([[0.487], [0.474], [0.461], [0.3], [0.481], [0.9]], dtype=torch.float64)
    return model, x, (x[:, 0] > 0.5).long(), lambda eps: (x[:, 0] - edge).abs() > eps


def stopping(at):
    """Returns a stand-in for fsync that is Ctrl-C in the middle of one write."""
    writes = itertools.count()

    def fsync(descriptor):
        if next(writes) == at:
            raise KeyboardInterrupt

    return fsync


@pytest.mark.parametrize(("kind", "seed"), [(network, 0), *((tree, seed) for seed in range(5))])
def test_any_sequence_of_runs_growths_stops_and_other_models(kind, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    draw = random.Random(seed)
    call = {"version": 0, "rows": range(6), "count": 3, "effort": "quick"}
    finished, outcomes = None, []
    for step in range(8):
        asked = call | draw.choice(CHANGES) if step else call
        model, x, y, truth = kind(asked["version"])
        rows = list(asked["rows"])[: asked["count"]]
        radii = sorted(draw.sample(RADII, draw.choice([1, 2])))
        monkeypatch.setattr("os.fsync", stopping(draw.choice([None, draw.randrange(8)])))
        settings = {"effort": asked["effort"], "chunk_size": 4, "progress": False}
        try:
            result = fw_plugins.run_evaluation(
                model, (x[rows], y[rows]), tmp_path, radii, **settings
            )
        except (KeyboardInterrupt, fw_plugins.InputError) as error:
            outcomes.append(error)
            assert finished is None or fw_plugins.load_evaluation(tmp_path).table() == finished
            continue
        for eps in radii:
            assert torch.equal(result.robust_at(eps), truth(eps)[rows])
        call, finished = asked, fw_plugins.load_evaluation(tmp_path).table()
    refusals = [str(error) for error in outcomes if isinstance(error, fw_plugins.InputError)]
    assert all(re.search(CAUSES, refusal) for refusal in refusals)
    assert finished is not None
