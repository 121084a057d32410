"""Other people's attacks as members of the ensemble. The verifier judges their examples too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.attacks.base import Attack
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.contest import Contest
from fw_plugins.problem.checks import as_tensor
from fw_plugins.problem.model import Classifier
from fw_plugins.problem.wrapping import Wrapped

Member = Attack | Callable[[Tensor, Tensor], Any]
"""One of our attacks, or ``(x, y) -> examples``, as every torchattacks attack is."""


def check_members(members: Any) -> None:
    if not isinstance(members, list | tuple) or not all(map(callable, members)):
        raise InputTypeError(
            "members must be a list of attacks, each callable as attack(x, y). For an ART attack, "
            "pass lambda x, y: attack.generate(x.cpu().numpy(), y.cpu().numpy())."
        )


def name_of(member: Member) -> str:
    return getattr(member, "__name__", type(member).__name__)


def run_member(contest: Contest, member: Member) -> None:
    task, name = contest.task, name_of(member)
    with contest.stage(name):
        for samples in task.batches(contest.standing()):
            contest.piece(_run_batch, contest, member, name, samples)


def _run_batch(contest: Contest, member: Member, name: str, samples: Tensor) -> None:
    task = contest.task
    near = task.domain.around(samples)
    x, y = near.inputs(torch.zeros_like(near.clean)), task.labels[samples]
    with _counted(task.classifier):
        if isinstance(member, Attack):
            found = member(task.classifier.model, x, y).adversarial
        else:
            found = as_tensor(f"The result of {name}", member(x, y))
    if found.shape != x.shape:
        raise InputError(
            f"The member {name} returned shape {tuple(found.shape)} for inputs of shape "
            f"{tuple(x.shape)}. It must return one example per input."
        )
    offer_examples(contest, samples, found)


def offer_examples(contest: Contest, samples: Tensor, examples: Tensor) -> None:
    """An example beyond the threat model is pulled inside, and counts only if it still works."""
    near = contest.task.domain.around(samples)
    point = near.region.pull_inside(near.point(examples).nan_to_num(0, 0, 0))
    contest.ledger.offer(samples, near, point)


@contextmanager
def _counted(classifier: Classifier) -> Iterator[None]:
    """Count the passes of an attack that holds its own reference to the model."""
    model: nn.Module = classifier.model
    if isinstance(model, Wrapped) and model.owner is not None:
        model = model.owner

    def count(tensor: Tensor) -> None:
        classifier.passes += len(tensor)

    def on_forward(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        count(inputs[0])
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(count)

    if isinstance(model, torch.jit.ScriptModule):  # takes no hooks
        yield
        return
    with model.register_forward_hook(on_forward):
        yield
