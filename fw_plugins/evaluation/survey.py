"""What the gradients at the clean inputs promise, and whether the model agrees with them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.attacks.objective import input_gradient
from fw_plugins.evaluation.contest import Contest
from fw_plugins.problem.losses import leads
from fw_plugins.problem.neighbourhood import Neighbourhood
from fw_plugins.search.blocks import patchwork

CHECKED_SAMPLES = 32


@dataclass(frozen=True)
class Survey:
    """All but ``samples`` are ``[samples, rivals]``."""

    samples: Tensor
    rivals: Tensor
    lead: Tensor
    gap: Tensor
    """The most that each lead can gain, if the model is linear."""
    predicted: Tensor
    """The gradient's forecast of each lead's change between two random vertices."""
    measured: Tensor
    """The real change. NaN for the samples that were not checked."""

    def fidelity(self) -> float:
        """The mean share of the real changes that a sample's gradients explain, up to scale."""
        checked = self.measured.isfinite().any(1)
        predicted, measured = self.predicted[checked], self.measured[checked].nan_to_num(0, 0, 0)
        scale = (predicted * measured).sum() / predicted.square().sum()
        error = (measured - scale.nan_to_num(0.0).clamp_min(0) * predicted).square().sum(1)
        missed = (error / measured.square().sum(1)).nan_to_num(1.0).clamp_max(1)
        return 1 - float((missed * (predicted != measured).any(1)).mean())


def survey(contest: Contest, samples: Tensor) -> Survey:
    """One forward pass per sample serves a backward pass for each of its rivals."""
    parts = contest.task.batches(samples)
    share = -(-CHECKED_SAMPLES // len(parts))
    tables = torch.cat([contest.piece(_survey_batch, contest, part, share) for part in parts], 1)
    return Survey(samples, tables[0].long(), *tables[1:])


def _survey_batch(contest: Contest, samples: Tensor, checked: int) -> Tensor:
    """The survey's tables, stacked in the order of its fields."""
    near, rivals = contest.task.domain.around(samples), contest.rivals(samples)
    origin = torch.zeros_like(near.clean)
    pattern = patchwork(near.shape, origin)
    there, back = near.region.vertex(pattern, origin), near.region.vertex(-pattern, origin)
    across = there - back

    lead, slopes = _slopes(contest, samples, near, rivals)
    gap, predicted = [], []
    for slope in slopes:
        gap.append((near.region.vertex(slope, origin) * slope).sum(1))
        predicted.append((across * slope).sum(1))

    rows = torch.arange(min(checked, len(samples)), device=samples.device)
    ends = [contest.query(samples[rows], near[rows], end[rows]) for end in (there, back)]
    measured = torch.full_like(lead, torch.nan)
    measured[rows] = (ends[0] - ends[1]).gather(1, rivals[rows])
    return torch.stack([rivals, lead, torch.stack(gap, 1), torch.stack(predicted, 1), measured])


def _slopes(
    contest: Contest, samples: Tensor, near: Neighbourhood, rivals: Tensor
) -> tuple[Tensor, list[Tensor]]:
    classifier, count = contest.task.classifier, rivals.shape[1]
    inputs = near.inputs(torch.zeros_like(near.clean)).requires_grad_()
    slopes = [torch.zeros_like(near.clean) for _ in range(count)]
    # A compiled backward pass overwrites what the forward pass saved, and so runs only once.
    shares_forward, drawn = not classifier.is_compiled, []
    for _ in range(contest.draws):
        for index, slope in enumerate(slopes):
            if index == 0 or not shares_forward:
                lead = leads(classifier(inputs), contest.task.labels[samples]).gather(1, rivals)
            again = shares_forward and index < count - 1
            found = input_gradient(classifier, lead[:, index], inputs, again=again)
            slope.add_(near.pull_back(found).nan_to_num(0, 0, 0), alpha=1 / contest.draws)
        drawn.append(lead.detach())
    return torch.stack(drawn).mean(0), slopes
