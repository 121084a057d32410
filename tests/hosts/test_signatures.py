"""A call to a host's own class means the same to ours, or is refused."""

from inspect import signature

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks import evasion
from art.defences.trainer import AdversarialTrainerMadryPGD

from entries import ENTRIES, art_classifier
from fw_integrations.art import AdversarialTrainerFWAdapt as Trainer
from fw_integrations.art import AutoStochasticFrankWolfe as ArtASFW
from fw_integrations.art import FrankWolfeAutoAttack as ArtEnsemble
from fw_integrations.art import StochasticFrankWolfe as ArtSFW
from fw_integrations.torchattacks import ASFW, SFW, FWAutoAttack
from fw_plugins import InputError
from models import Counter, best_margin, count_correct, digits_problem, distance, linear_problem

HOSTS = {
    SFW: torchattacks.PGD,
    ASFW: torchattacks.APGD,
    FWAutoAttack: torchattacks.AutoAttack,
    ArtSFW: evasion.ProjectedGradientDescent,
    ArtASFW: evasion.AutoProjectedGradientDescent,
    ArtEnsemble: evasion.AutoAttack,
    Trainer: AdversarialTrainerMadryPGD,
}
each = pytest.mark.parametrize("kind", HOSTS, ids=lambda kind: kind.__name__)


def built(kind, *positional, model=None, **named):
    model = model or linear_problem()[0]
    if kind not in (SFW, ASFW, FWAutoAttack):
        clip_values = (0, 255) if kind is Trainer else (0, 1)
        model = art_classifier(model, (3, 4, 4), 2, clip_values=clip_values)
    return kind(model, *positional, **named)


def defaults(kind):
    return {name: one.default for name, one in list(signature(kind).parameters.items())[1:]}


@each
def test_the_hosts_arguments_are_taken_in_the_hosts_order(kind):
    ours = signature(kind).parameters.values()
    positional = [one.name for one in ours if one.kind is one.POSITIONAL_OR_KEYWORD]
    assert positional == list(signature(HOSTS[kind]).parameters)
    theirs = defaults(HOSTS[kind])
    for made in (built(kind, *theirs.values()), built(kind, **theirs)):
        assert all(
            getattr(made, name) == theirs[name] for name in theirs.keys() - {"summary_writer"}
        )


@each
def test_types_are_strict_but_numpys_scalars_will_do(kind):
    for name, default in defaults(HOSTS[kind]).items():
        if type(default) not in (bool, int) or name in ("summary_writer", "eps", "eps_step"):
            continue
        built(kind, **{name: np.asarray(default)[()]})
        for wrong in (
            ("False", 0.5 if name == "verbose" else 1)
            if type(default) is bool
            else (True, 2.5, "3")
        ):
            with pytest.raises(InputError, match=name):
                built(kind, **{name: wrong})


@pytest.mark.parametrize(
    ("kind", "positional"),
    [
        (SFW, ("Linf", 0.03, 10)),
        (FWAutoAttack, ("Linf", 0.03, "quick")),
        (ArtSFW, (np.inf, 0.03, 40)),
        (ArtSFW, (2, 12.0, 10, True)),
        (ArtSFW, (True,)),
        (ArtASFW, (np.inf, 0.03, 500)),
        (ArtASFW, (2, 12.0, 10, False, 64)),
        (ArtEnsemble, (np.inf, 0.03, "reference")),
        (Trainer, (0.5,)),
        (Trainer, (4,)),
        (Trainer, (128, 2)),
        (Trainer, (4, np.inf, "fixed")),
    ],
)
def test_arguments_in_another_order_are_not_misread(kind, positional):
    with pytest.raises(InputError):
        built(kind, *positional)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (ArtEnsemble, "targeted", True),
        (ArtEnsemble, "estimator_orig", art_classifier(linear_problem()[0], (3, 4, 4), 2)),
        (ArtSFW, "decay", 1.5),
        (Trainer, "num_random_init", 5),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, name, value):
    with pytest.raises(InputError, match=name):
        built(kind, **{name: value})


@pytest.mark.parametrize("version", ["plus", "rand"])
def test_the_larger_versions_of_autoattack_attack_more(version):
    model, x, y = linear_problem(count=6)
    passes = {}
    for name in ("standard", version):
        counter = Counter(model)
        examples = FWAutoAttack(counter, "Linf", 0.02, name, 10, None, effort="quick")(x, y)
        assert count_correct(model, examples, y) == (best_margin(model, x, y, 0.02) < 0).sum() > 0
        passes[name] = counter.passes
    assert passes[version] > passes["standard"] + 1000


def test_decay_is_the_momentum():
    model, x, y = digits_problem(20)

    def examples(**settings):
        return ENTRIES["art.SFW"](model, x, y, 0.2, **settings)

    assert torch.equal(examples(decay=0.9), examples(momentum=0.9))
    assert not torch.equal(examples(decay=1.0), examples())


def test_random_eps_draws_a_smaller_radius_for_each_call():
    _, x, y = linear_problem()
    attack = built(ArtSFW, eps=0.1, max_iter=1, random_eps=True)
    radii = {float(distance(attack.generate(x.numpy(), y.numpy()), x).max()) for _ in range(3)}
    assert len(radii) == 3
    assert max(radii) < 0.1 == attack.eps


@pytest.mark.parametrize("other", [{"eps": 0.3}, {"eps": 0.001}, {"norm": 2}, {"targeted": True}])
def test_an_art_member_under_another_threat_is_refused(other):
    model, x, y = linear_problem()
    classifier = art_classifier(model, x.shape[1:], 2)
    member = evasion.FastGradientMethod(classifier, "inf", 0.02)
    attack = ArtEnsemble(classifier, np.inf, 0.02, 0.01, [member, evasion.DeepFool(classifier)])
    member.set_params(**other)
    with pytest.raises(InputError, match=f"has {next(iter(other))}="):
        attack.generate(x.numpy(), y.numpy())


@pytest.mark.parametrize("entry", ["evaluate", "torchattacks.ASFW", "art.FrankWolfeAutoAttack"])
def test_a_row_of_labels_must_name_one_class(entry):
    model, x, y = linear_problem(3, count=6)
    one_hot = torch.eye(3)[y]
    two_hot = one_hot + one_hot.roll(1, 1)
    attack = ENTRIES[entry]
    assert torch.equal(attack(model, x, 0.7 * one_hot + 0.1, 0.02), attack(model, x, y, 0.02))
    for labels in (two_hot, two_hot.bool(), two_hot / 2, (two_hot + one_hot) / 2):
        with pytest.raises(InputError, match="one class"):
            attack(model, x, labels, 0.02)
