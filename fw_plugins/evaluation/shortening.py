"""The stages of the radius search. Each sample's ball reaches as far as its nearest example."""

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices
from fw_plugins.evaluation.known import Found, Known, Round, highest, put
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages import Stage
from fw_plugins.evaluation.stages.escalation import inspection
from fw_plugins.evaluation.stages.pairs import linearisation, screening, slack
from fw_plugins.models.bpda.rules import CUTS, Kind
from fw_plugins.models.model import FLOAT_NOISE
from fw_plugins.search.minimum_norm import MinimumNorm
from fw_plugins.search.search import Jobs, Start

STAGE = "smallest perturbation"
# The steps of each search, and the size of its first.
BUDGETS = {
    "from clean": (6, 0.5),
    "smoothed": (6, 0.5),
    "by target": (10, 0.5),
    "from example": (20, 1.0),
    "polish": (12, 0.25),
}
# On so many samples the smoothed gradient competes with the plain one, and must win this share.
COMPARED, CLEAR_WIN = 16, 0.75


def _round(known: Known, plan: Plan, key: str, wanted: Tensor, *, smooths: bool) -> Round | None:
    """``wanted`` flags samples, or for each sample at most one target."""
    samples = indices(wanted.view(len(wanted), -1).any(1))
    if len(samples) == 0:
        return None
    # The other surrogates give a gradient other units than the scores.
    kinds: frozenset[Kind] = CUTS | {"relu"} if smooths else CUTS
    search = MinimumNorm(
        steps=BUDGETS[key][0],
        first_size=BUDGETS[key][1],
        momentum=plan.momentum,
        surrogates=kinds & frozenset(known.obstacles or ()),
        noise=known.noise,
        accepts_thin=known.draws == 1 and known.noise <= FLOAT_NOISE,
    )
    aims = (wanted.nonzero()[:, 1], slack(known, plan)[samples]) if wanted.ndim == 2 else ()
    start: Start = "best" if key in ("from example", "polish") else "clean"

    def learn(known: Known, found: Found) -> Known:
        won = put(known.flags(f"{key} won"), samples, found.get("fooled", False))
        return known.with_table(key, known.flags(key, wanted) | wanted).with_table(
            f"{key} won", won
        )

    return Round(STAGE, Jobs.of(search, start, samples, known.seeds[samples], *aims), learn)


def from_clean(known: Known, plan: Plan) -> Round | None:
    wanted = known.standing & ~known.flags("from clean")
    return _round(known, plan, "from clean", wanted, smooths=False)


def every_class_in_reach(known: Known, plan: Plan) -> Round | None:
    """That one class can win is given here. It must not end the look at the others."""
    return linearisation(known.with_table("pairs", torch.ones_like(known.gap).bool()), plan)


def smoothed(known: Known, plan: Plan) -> Round | None:
    """The first search again with smooth kinks, which helps on rough models and harms on others."""
    if "smoothed" in known.tables or "relu" not in (known.obstacles or ()):
        return None
    wanted = highest(derive(known.seeds, -6), known.standing, COMPARED)
    return _round(known, plan, "smoothed", wanted, smooths=True)


def smoothing_pays(known: Known) -> bool:
    return bool(known.flags("smoothed won").sum() > CLEAR_WIN * known.flags("smoothed").sum())


def by_target(known: Known, plan: Plan) -> Round | None:
    """The nearest class first, so that its example cuts the search for the others short."""
    could_reach = known.lead + slack(known, plan)[:, None] * known.gap > 0
    is_open = (could_reach | known.suspect[:, None]) & known.lead.isfinite()
    is_open &= known.standing[:, None] & ~known.flags("by target", is_open)
    nearest = known.ranked((known.gap / -known.lead).where(is_open, torch.nan), 1)
    wanted = is_open & torch.zeros_like(is_open).scatter(1, nearest, True)
    return _round(known, plan, "by target", wanted, smooths=smoothing_pays(known))


def from_example(known: Known, plan: Plan) -> Round | None:
    """The smoothed gradient finds a better basin, and the true one finishes."""
    wanted = known.standing & ~known.flags("from example")
    return _round(known, plan, "from example", wanted, smooths=True)


def polish(known: Known, plan: Plan) -> Round | None:
    return _round(known, plan, "polish", known.standing & ~known.flags("polish"), smooths=False)


# Each of these is one sweep, after which the balls shrink and some samples drop out.
SEARCHES: dict[str, tuple[Stage, ...]] = {
    "from clean": (inspection, from_clean),
    "by target": (screening, every_class_in_reach, inspection, smoothed, by_target),
    "from example": (inspection, from_example),
    "polish": (inspection, polish),
}
