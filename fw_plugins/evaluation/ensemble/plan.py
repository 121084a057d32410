"""Every budget and threshold of the ensemble. An effort is a plan."""

from dataclasses import dataclass, replace
from typing import Literal

from fw_plugins.problem.goals import Goal
from fw_plugins.search.search import Start

Effort = Literal["quick", "standard", "thorough", "reference"]


@dataclass(frozen=True, kw_only=True)
class Restarts:
    """How a method restarts: first from the clean input, and then from random vertices."""

    counts: tuple[int, ...]
    """The number of restarts for a sample in each round, which run side by side."""
    smoothing: tuple[float, float]
    """The range from which a random restart draws the first width of its surrogates."""


@dataclass(frozen=True)
class Attempt:
    """One more run on a target. Each is longer than the last, and goes to closer calls.

    Attributes:
        steps: The length of the run.
        targets: How many of a sample's targets may get it.
        reach: A target gets it if it lacks less than this multiple of what the runs have gained.
        widths: The first and the last width. Coarse steps need a sharp end, and many fine ones a
            soft end, so the attempts differ.
        search: The rank of its search among those that are worth running.
    """

    steps: int
    targets: int
    reach: float
    widths: tuple[float, float]
    search: int = 0


@dataclass(frozen=True)
class ShorteningRun:
    """The settings of one run of the minimum-norm search."""

    start: Start
    steps: int
    first_size: float
    smoothing: float = 0.0
    """The first width of the smoothed ReLUs, or 0 for the true gradient."""


@dataclass(frozen=True)
class WorstCaseBudget:
    """What the search may spend.

    Attributes:
        steps: The length of an ascent.
        trial_steps: That of a trial.
        tried: The number of a chunk's samples on which each method is tried.
        squares: The steps of Square and its queries in each, where it pays.
        blocks: The number of finite differences, where no gradient serves.
        telling_gain: A method goes to all samples if its trial adds this share to the gain so far.
    """

    steps: int
    trial_steps: int
    tried: int
    squares: tuple[int, int]
    blocks: int
    telling_gain: float = 0.02


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The numbers that the stages go by.

    Gains and margins are in the model's own units, so no threshold is a number of logits.
    """

    # The cheap stages.

    momentum: float = 0.25
    opening_steps: int = 3
    opening_slack: float = 4.0
    """A sample that lacks this many times its gap skips the rest of the opening steps."""
    pair_steps: int = 10
    """The steps for one pair of sample and target."""
    sparse_steps: int = 3
    """A sparse region gets this many times the steps, since most are spent in wider ones."""
    hull_steps: int = 18
    """A region that limits which pixels change gets this many more, for the same reason."""

    # Which targets are tried.
    targets: int = 9
    """The number of targets whose gradients one round takes for a sample."""
    likeliest_targets: int = 3
    """So many of them are chosen by their margins alone."""
    screening_moves: int = 8
    """With more targets than that, this many random moves show how steep each is."""
    screening_error: float = 1.5
    """A target is spared its gradient if it stays out of reach even when this much steeper."""
    subsets: int = 128
    """For a goal that needs several targets at once, the most sets to try on a sample."""

    # How far a gap is trusted.
    least_slack: float = 2.0
    """A job ends once ``margin + slack * gap < 0``. The slack is at least this."""
    slack_headroom: float = 1.5
    """It is also at least this multiple of the most by which a gap has been outdone."""
    later_slack: float = 4.0
    """The least slack of the dearer methods, on all but a sample's best target."""
    vertex_error: float = 0.5
    """A gradient's forecasts are tested if its vertex's gain is off by this share of the gap."""
    forecasts_tested: int = 16
    """They are tested on so many random samples too, which finds a fault of a fifth of them."""
    forecast_error: float = 0.12
    """A gradient is suspect if it misses this share of both a short and a long move's effect."""

    # How far a method spreads.
    rounds: int = 6
    """The most rounds of each method. Every round costs about twice the one before."""
    randomised_rounds: int = 3
    closest: int = 6
    """So many of the closest calls meet every method, whatever it yields."""
    closest_to_cross_check: int = 3
    """Once a surrogate pays, only so many meet finite differences, the dearest to try. At least
    so many meet a patch in every place."""
    place_share: float = 0.3
    """At least this share of the survivors meet a patch in every place. With 0, none does."""
    reach: float = 6.0
    """A method goes to the samples that lack less than this many of its typical gains. For gains
    with an exponential tail, that misses 1 break in 5,000."""
    continuing_reach: float = 12.0
    """The same for a method that goes on from the best point, whose rounds add up."""
    well_measured: int = 32
    """With so many gains of one round, the next is the largest only once in 33 times."""
    beyond_largest_gain: float = 1.5
    """The round then goes no farther than this multiple of the largest."""
    place_reach: float = 3.0
    """The same for trying every place of a patch, which costs as much as all the restarts."""
    reach_per_round: float = 1 / 12
    """Twice the cost needs twice the chance, which with that tail takes this share of the reach."""
    carried_restarting: float = 0.15
    """A round without gain does not rule out a jump, so the next still expects this share."""
    carried_continuing: float = 0.7
    """The same for a method that goes on from the best point."""
    carried_roughness: float = 0.12
    """The methods that go on from the best point expect this share of what restarts gained."""
    prior_queries: int = 4000
    """On a rough sample Square keeps that hope, until about so many queries have told otherwise."""
    telling_gain: float = 0.1
    """A method pays if it gains this share of what the gaps promised."""
    telling_shortfall: float = 0.25
    """It also pays if it gains this share of what the survivors lack."""

    # Each method's rounds.
    restart_steps: int = 16
    restarts: Restarts = Restarts(counts=(1, 2, 8), smoothing=(0.05, 0.4))
    plateau_restarts: Restarts = Restarts(counts=(1, 4, 8), smoothing=(0.03, 0.1))
    """Leaving a plateau is a matter of the start, and wide surrogates make all starts end alike."""
    polishes: tuple[tuple[int, float], ...] = ((16, 0.25),) * 3
    """Each round's steps and first step size."""
    plateau_steps: int = 32
    asfw_steps: int = 100
    absolute_score_steps: int = 5
    reversal_steps: int = 5
    squares: tuple[tuple[int, int], ...] = ((3, 16), (8, 16), (8, 32), (16, 32), (32, 32), (64, 32))
    """Each round's steps, and its queries in one step."""
    pixel_square_rounds: int = 2
    """Where pixels are counted, later rounds gain less than restarts with a sound gradient do."""
    smooth_square_rounds: int = 2
    """Where nothing has outdone the plain gradient, even the closest call gets only so many."""
    coordinates: tuple[tuple[int, int], ...] = ((64, 64), (64, 128))
    difference_blocks: tuple[int, ...] = (192, 3072, 3072, 3072)
    ray_steps: int = 4000
    row_moves: tuple[tuple[int, int], ...] = ((16, 64), (32, 64))
    long_steps: int = 48
    long_step_size: float = 0.2
    """Short enough for a gradient that turns within a fraction of eps, as a spectrogram's does."""
    long_momentum: float = 0.6
    """It averages the gradients from both sides of a ridge."""
    longer_momentum: float = 0.9
    """For a second, longer run, where the first has paid."""
    local_searches: tuple[tuple[int, int], ...] = ((106, 4), (177, 6), (2000, 1))
    """The steps of each round of the iterated local search, and a sample's jobs in it. Only a
    rough model gets the last."""
    local_reach: float = 1.0
    """It costs many times as much as the long ascent, and so goes less far."""
    audited_local_reach: float = 11.0
    """The full effort adds this many times that reach."""
    finishing_steps: int = 16
    """At full precision, for the calls that rounding in the searches may have decided."""
    finishing_step_size: float = 0.05
    most_places: int = 1024
    """A large image has more places for a patch than are worth asking about. Its gaps choose."""
    places_at_once: int = 32
    refined_places: int = 12
    place_steps: int = 7

    # A randomised model.
    stochastic_steps: int = 130
    """With one draw each, on every sample that some draw gets right."""
    further_steps: int = 24
    """Towards each of the other likely targets."""
    least_signal: float = 2.0
    """The draws grow until a run's mean gradient has this many times the square of mere noise."""
    most_draws: int = 4
    """For one step."""
    settled_chance: float = 0.02
    """A sample whose draws are nearly all wrong has little to gain from more."""
    search_votes: int = 15
    """The draws by which the searches choose among their own candidates."""

    faint_noise: float = 0.05
    """Where the draws spread by less than this share of the gain, the ensemble is stronger."""

    # The relaxed model. Its widths are shares of a step of the model.
    attempts: tuple[Attempt, ...] = (
        Attempt(steps=30, targets=9, reach=1.5, widths=(0.3, 0.01)),
        Attempt(steps=40, targets=2, reach=0.3, widths=(0.3, 0.04)),
        Attempt(steps=50, targets=2, reach=0.15, widths=(0.15, 0.005), search=1),
        Attempt(steps=100, targets=1, reach=0.1, widths=(0.3, 0.02)),
    )
    relaxed_gain: float = 0.03
    """It goes to all samples if it adds this share to the gain of plain BPDA, which costs less."""

    # A worst case.
    for_figures: WorstCaseBudget = WorstCaseBudget(120, 25, 3, (32, 32), 3072)
    """For a task whose accuracy is the worst case."""
    for_metrics: WorstCaseBudget = WorstCaseBudget(5, 5, 3, (8, 16), 192, telling_gain=0.1)
    """For a task whose accuracy the ensemble has settled."""
    reallocation_sizes: tuple[float, ...] = (0.15, 0.6)
    """The share of a budget in L1 that a reallocation moves at first. A large budget needs less."""
    unmasking_gain: float = 0.25
    """A trial that adds this share to the gain so far shows that the plain gradient was masked."""
    forecast_headroom: float = 1.25
    """A further target is attacked if it could win by outdoing its forecast by this factor."""

    # Shortening an example.
    from_clean: ShorteningRun = ShorteningRun("clean", 6, 0.5)
    by_target: ShorteningRun = ShorteningRun("clean", 10, 0.5)
    from_example: ShorteningRun = ShorteningRun("best", 24, 1.0, smoothing=0.15)
    last_polish: ShorteningRun = ShorteningRun("best", 12, 0.25)
    shortening_restarts: tuple[tuple[int, ShorteningRun], ...] = (
        (9, ShorteningRun("clean", 20, 1.0, smoothing=0.5)),
        (5, ShorteningRun("vertex", 24, 0.5, smoothing=0.3)),
        (3, ShorteningRun("vertex", 36, 0.5, smoothing=0.15)),
        (2, ShorteningRun("vertex", 48, 1.0, smoothing=0.5)),
    )
    """Each round with the number of targets that it keeps. The ReLUs are smoothed widely, because
    the units that lead to the nearest example may be far from active at the clean input."""
    shortening_trial: int = 16
    """Those restarts go to all samples only if one of so many comes nearer."""

    # The audit.
    audited_bound: float | None = 0.05
    """Enough survivors get the full effort to bound ``could_fall`` by this. None has no audit."""
    audited: tuple[int, int] = (8, 24)
    """The fewest and the most of a run. The most bound it by an eighth of the robust accuracy."""
    audited_run: int = 1000
    """In a larger run, the bound tightens and the audit grows with the root of its size."""
    run_samples: int = 0
    """The number of samples in the whole run, as far as it is known."""
    audited_restart_rounds: int = 2
    checks_distances: bool = True
    """The ensemble attacks below every smallest perturbation, and not only the suspect ones."""

    def without_audit(self) -> "Plan":
        """Return this plan with no sample drawn for the full effort, unless all are to get it."""
        return self if self.audited_bound == 0 else replace(self, audited_bound=None)


PLANS: dict[str, Plan] = {
    "quick": Plan(
        rounds=1,
        ray_steps=500,
        long_steps=0,
        stochastic_steps=30,
        local_searches=(),
        place_share=0.0,
        for_figures=WorstCaseBudget(20, 10, 1, (8, 16), 192),
        for_metrics=WorstCaseBudget(3, 3, 1, (3, 16), 192, telling_gain=0.1),
        audited_bound=None,
        checks_distances=False,
    ),
    "standard": Plan(),
    "thorough": Plan(
        for_figures=WorstCaseBudget(300, 100, 16, (128, 32), 3072),
        for_metrics=WorstCaseBudget(32, 16, 16, (32, 32), 3072),
        stochastic_steps=300,
        further_steps=100,
        most_draws=16,
        audited_bound=0.0,
    ),
    "reference": Plan(),
}


def plan_for(effort: Effort, goal: Goal, *, randomised: bool) -> Plan:
    """Return an effort's plan, adapted to the goal and to a model that is randomised."""
    plan = PLANS[effort]
    if randomised:
        plan = replace(plan, rounds=min(plan.rounds, plan.randomised_rounds))
    if goal.is_joint:  # balancing several conditions takes longer than raising one
        polishes = (64, 0.25), (128, 0.06), (128, 0.06)
        plan = replace(plan, restart_steps=64, polishes=polishes)
    return replace(plan, targets=plan.targets + goal.needed - 1)
