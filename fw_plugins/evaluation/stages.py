"""The ensemble's stages, from the cheapest to the dearest."""

from functools import partial

import torch
from torch import Tensor

from fw_plugins.attacks.objective import NoGradientError
from fw_plugins.attacks.run import Leg
from fw_plugins.core.steps import Linear
from fw_plugins.evaluation import audit
from fw_plugins.evaluation.contest import Contest
from fw_plugins.evaluation.pairs import MOMENTUM, ascend, legs_for
from fw_plugins.evaluation.rays import follow_rays
from fw_plugins.evaluation.restarts import play_rounds, polish_best
from fw_plugins.evaluation.reversal import reversal
from fw_plugins.evaluation.secant import draws_per_slope, secant_step
from fw_plugins.evaluation.survey import Survey, survey

OPENING_STEPS, PAIR_STEPS = 3, 10
# A pair is dropped once lead + slack * gap < 0. The slack is at least this,
LEAST_SLACK = 2.0
# and at least this multiple of the most by which any pair has outdone its gap.
SLACK_HEADROOM = 1.5
# Gradients that explain less of the model's real changes get a second opinion.
LEAST_FIDELITY = 0.8
SECANT_BLOCKS_AND_PROBES = ((192, 8), (3072, 3))
# Further steps at the finest blocks. Each costs about as much as a fifth rung.
LATER_SECANT_STEPS, SECANT_DOUBLINGS = 3, 5
RAY_QUERIES = 4000
# A model is reported as rough if one round adds this share of what the first gap promised, or if
# its gradients explain less than this share. Neither figure steers the search.
ROUGH_GAIN, ROUGH_FIDELITY = 0.1, 0.5


def opening(contest: Contest) -> Tensor:
    """A few steps on cross-entropy, which fell the easy samples and rank the rivals of the rest.

    Returns the samples whose gradient was of no use.
    """
    standing, blind = contest.standing(), torch.zeros_like(contest.ledger.success)
    with contest.stage("opening"):
        for pool in contest.task.pools(standing):
            blind[pool] = contest.piece(_open, contest, pool)
    if not contest.has_gradient:
        contest.doubts["no gradient"] += len(standing)
    return contest.standing(blind.nonzero()[:, 0])


def _open(contest: Contest, samples: Tensor) -> Tensor:
    near, leg = contest.task.domain.around(samples), Leg(OPENING_STEPS, "ce", Linear(), MOMENTUM)
    try:
        return ascend(contest, samples, near, torch.zeros_like(near.clean), [leg]).blind
    except NoGradientError:
        contest.has_gradient = False
        return torch.ones_like(samples, dtype=torch.bool)


def pairs(contest: Contest) -> Survey:
    """Ascend each sample's most promising rival, and every other that the gap cannot rule out."""
    with contest.stage("pairs"):
        found = survey(contest, contest.standing())
        promise = found.lead + found.gap
        wanted = promise == promise.amax(1, keepdim=True)
        tried = torch.zeros_like(wanted)
        slack = contest.piece(slack_needed, contest, found)
        while wanted.any():
            for pool in contest.task.pools(wanted.nonzero()):
                contest.piece(ascend_pairs, contest, found, pool, slack)
            tried |= wanted
            slack = contest.piece(slack_needed, contest, found)
            wanted = ~tried & (found.lead + slack * found.gap > 0)
    return found


def ascend_pairs(contest: Contest, found: Survey, pool: Tensor, slack: float | None) -> None:
    """Each row of ``pool`` holds a pair's row and column in the survey."""
    pool = pool[~contest.ledger.success[found.samples[pool[:, 0]]]]
    if len(pool):
        samples, rivals = found.samples[pool[:, 0]], found.rivals[pool[:, 0], pool[:, 1]]
        near = contest.task.domain.around(samples)
        legs = legs_for(contest, PAIR_STEPS, 1.0)
        ascend(contest, samples, near, torch.zeros_like(near.clean), legs, rivals, slack)


def slack_needed(contest: Contest, found: Survey) -> float:
    """The gap's track record on this chunk."""
    gain = contest.leads[found.samples].gather(1, found.rivals) - found.lead
    return max(LEAST_SLACK, SLACK_HEADROOM * float((gain / found.gap).nan_to_num(0, 0, 0).max()))


def polish(contest: Contest) -> None:
    """Finish the climbs that the gap cut short, so that later gains show what it missed."""
    audit.widen(contest, partial(polish_best, contest), audit.probes(contest, 12, 4))


def rung(contest: Contest, number: int, last: audit.Trial | None) -> audit.Trial:
    """Rung 0 is one round of restarts and Square, and each later rung has twice as many."""
    rounds = range(2**number, 2 ** (number + 1))
    wave = audit.probes(contest, 12, 4) if last is None else audit.in_reach(contest, last, number)
    return audit.widen(contest, partial(play_rounds, contest, rounds=rounds), wave, number, last)


def second_opinion(contest: Contest, blind: Tensor, searched: Tensor) -> bool:
    """Measure slopes without autograd. Returns whether that outdid it on ``searched`` samples."""
    outdone, draws = False, contest.piece(draws_per_slope, contest)
    for blocks, probes in SECANT_BLOCKS_AND_PROBES:
        search = partial(secant_step, contest, blocks=blocks // draws, draws=draws)
        candidates = contest.standing(searched)
        wave = candidates[torch.randperm(len(candidates), device="cpu")[:probes]]
        with contest.stage("secants"):
            trial = audit.widen(
                contest, search, torch.cat([contest.standing(blind), wave]).unique()
            )
        sighted = trial.gains[~torch.isin(trial.samples, blind)]
        outdone |= bool((sighted > 0).float().mean() > 0.5)
    with contest.stage("secants"):
        for _ in range(LATER_SECANT_STEPS):
            wave = audit.in_reach(contest, trial, SECANT_DOUBLINGS)[:probes]
            trial = audit.widen(contest, search, wave, SECANT_DOUBLINGS)
    return outdone


def rays(contest: Contest, flat: Tensor) -> None:
    """For the ``flat`` samples and the closest calls, and on for as long as some fall."""
    tried = flat[:0]
    wave = torch.cat([flat, audit.probes(contest, 6, 2)]).unique()
    while len(wave):
        with contest.stage("rays"):
            follow_rays(contest, wave, RAY_QUERIES // contest.draws)
        if not contest.ledger.success[wave].any():
            break
        tried = torch.cat([tried, wave])
        wave = contest.standing()
        wave = wave[~torch.isin(wave, tried)][: 2 * len(tried)]


def search(contest: Contest, rungs: int, precision: torch.dtype | None) -> None:
    """Every stage that this model turns out to need."""
    clean_margin = contest.ledger.margin.clone()
    fidelity, promised = 1.0, torch.inf
    with contest.task.classifier.lowered(precision):
        blind = opening(contest)
        if contest.has_gradient and len(contest.standing()) > len(blind):
            found = pairs(contest)
            fidelity, promised = found.fidelity(), float(found.gap.median())
    if len(contest.standing()) == 0:
        return
    misleads = False
    if contest.has_gradient:
        contest.doubts["zero gradient"] += len(blind)
        polish(contest)
        misleads = len(contest.standing()) > len(blind) and reversal(contest)
    trial = first = rung(contest, 0, None)

    if len(blind) or misleads or fidelity < LEAST_FIDELITY:
        misleads |= second_opinion(contest, blind, first.samples)
    if misleads:
        contest.doubts["misleading gradient"] += len(contest.standing())
    for number in range(1, rungs):
        trial = rung(contest, number, trial)

    contest.doubts["undefined"] += len(contest.standing(contest.undefined.nonzero()[:, 0]))
    if len(blind) or misleads or contest.saw_flat_scores:
        unmoved = (contest.ledger.margin == clean_margin) & contest.saw_flat_scores
        flat = contest.standing(unmoved.nonzero()[:, 0])
        rays(contest, flat)
        contest.doubts["flat scores"] += len(contest.standing(flat))
    elif contest.draws == 1 and (
        first.typical_gain > ROUGH_GAIN * promised or fidelity < ROUGH_FIDELITY
    ):
        contest.doubts["rough"] += len(contest.standing())
