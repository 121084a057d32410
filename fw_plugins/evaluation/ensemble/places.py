"""The method that tries a patch in every place, and refines it where the model answered worst."""

import math
from dataclasses import dataclass

from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.evaluation.ensemble.estimates import typical_gain
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.reach import LARGEST_SHORTFALL, MarginMethod
from fw_plugins.evaluation.ensemble.schedule import Method, Run
from fw_plugins.search.places import AtPlace, PlaceSurvey
from fw_plugins.search.search import Jobs


@dataclass(frozen=True, kw_only=True, eq=False)
class EveryPlace(MarginMethod):
    """A survey, and then Frank-Wolfe at its best places. Both together are judged as one round."""

    refined: int
    """The number of places that get the steps."""

    def score(self, evidence: Evidence) -> Tensor:
        """A patch keeps few of the gaps' promises, so only what has been reached counts here."""
        return evidence.margin.clamp(-LARGEST_SHORTFALL, 0)

    def trial_order(self, evidence: Evidence) -> Tensor:
        return evidence.margin

    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        record = evidence.of(self.name)
        reach = self.reach * typical_gain(evidence, record.gain(0) + record.gain(1).nan_to_num(0))
        return [(self.score(evidence) > -reach) & self.applies, record.has_run(0)]

    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        samples = indices(wanted)
        seeds = evidence.seeds[samples]
        if number:
            if evidence.places is None:
                return []
            seeds = evidence.places[samples].flatten()
            samples = samples.repeat_interleave(evidence.places.shape[1])
        targets = evidence.ranked(evidence.reached, 1)[samples]
        return [Jobs.of(self.searches[number], "clean", samples, seeds, targets)]

    def gains(self, evidence: Evidence, run: Run, before: Tensor) -> Tensor:
        if run.number == 0 and run.outcome is not None:
            best = run.outcome.measures.places[:, : self.refined]
            if evidence.places is None:
                evidence.places = best.new_zeros(len(before), best.shape[1])
            evidence.places[run.jobs.sample] = best
        return Method.gains(self, evidence, run, before)


def place_methods(evidence: Evidence, plan: Plan) -> list[Method]:
    """Return that method, if the threat is a patch and the goal is a plain margin."""
    traits = evidence.traits
    is_simple = traits.needed == 1 and traits.draws == 1 and not traits.is_joint
    if not (plan.place_share and traits.has_places and is_simple and evidence.has_gradient):
        return []
    among = evidence.unbroken | evidence.of("places").has_run(0)
    places = min(math.prod(traits.shape[-2:]), plan.most_places)
    width = min(places, plan.places_at_once)
    method = EveryPlace(
        name="places",
        stage="every place",
        searches=[
            PlaceSurvey(steps=1 + -(-places // width), width=width),
            AtPlace(steps=plan.place_steps),
        ],
        applies=~evidence.no_gradient,
        trial_size=max(math.ceil(plan.place_share * int(among.sum())), plan.closest_to_cross_check),
        reach=plan.place_reach,
        aims_further=False,
        refined=plan.refined_places,
    )
    return [method]
