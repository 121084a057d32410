"""Side inputs follow their rows and never change, and a Margin takes any labels and a verdict."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader, Subset, TensorDataset

import fw_plugins
from entries import art_classifier
from fw_integrations import art, torchattacks
from fw_plugins import InputError, tasks
from fw_plugins.budgets import Fixed
from masked import Masked, masked_problem

EPS = 0.03
QUICK = {"effort": "quick", "progress": False}

evaluate = partial(fw_plugins.evaluate, **QUICK)
run = partial(fw_plugins.run_evaluation, chunk_size=7, **QUICK)


class Careless(Masked):
    """Spoils its side inputs once it has read them."""

    def forward(self, tokens, attention_mask, prompt):
        scores = super().forward(tokens, attention_mask.clone(), prompt)
        attention_mask.zero_()
        prompt.clear()
        return scores


class Noisy(Masked):
    def forward(self, tokens, attention_mask, prompt):
        return super().forward(tokens + 0.002 * torch.randn_like(tokens), attention_mask, prompt)


@pytest.fixture
def case():
    made = masked_problem()
    assert 3 <= (made.distance > EPS).sum() <= 9
    return made


@torch.no_grad()
def margin_at(examples, case):
    scores = Masked.forward(case.model, torch.as_tensor(examples), **case.side)
    return scores.diff()[:, 0] * (1 - 2 * case.y)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def as_dicts(case):
    """The model does not name the key "source"."""
    return [
        {"x": x, "label": y, "source": "a book"} | {key: own[i] for key, own in case.side.items()}
        for i, (x, y) in enumerate(zip(case.x, case.y, strict=True))
    ]


# Evaluations


@pytest.mark.parametrize(
    "settings",
    [{"effort": "standard"}, {"chunk_size": 5}, {"batch_size": 5}],
    ids=str,
)
def test_an_evaluation_is_exact_at_every_radius(case, settings):
    radii = [0.01, EPS, 0.06]
    result = evaluate(case.model, (case.x, case.y), radii, side_inputs=case.side, **settings)
    assert torch.equal(result.unbroken_radii, (case.distance[:, None] > torch.tensor(radii)).sum(1))
    assert_close(result.margin, margin_at(result.adversarial, case))
    assert not result.findings


@pytest.mark.parametrize(
    ("mask", "prompt"), [(torch.Tensor.numpy, np.array), (torch.Tensor.bool, tuple)]
)
def test_arrays_and_tuples_serve_too(case, mask, prompt):
    side = {"attention_mask": mask(case.side["attention_mask"])}
    side["prompt"] = prompt(case.side["prompt"])
    result = evaluate(case.model, TensorDataset(case.x, case.y), EPS, side_inputs=side)
    assert torch.equal(result.robust, case.distance > EPS)


def test_the_items_of_a_list_may_differ_in_length_and_are_never_changed(case):
    def model(tokens, kept, prompt):
        mask = torch.stack([torch.bincount(places, minlength=6) for places in kept])
        for places in kept:
            places.zero_()
        return case.model(tokens, mask, prompt)

    kept = [row.nonzero()[:, 0] for row in case.side["attention_mask"]]
    side = {"kept": kept, "prompt": case.side["prompt"]}
    result = evaluate(model, (case.x, case.y), EPS, side_inputs=side, chunk_size=5)
    assert torch.equal(result.robust, case.distance > EPS)
    assert torch.equal(torch.cat(kept), case.side["attention_mask"].nonzero()[:, 1])


@pytest.mark.parametrize("batch_size", [None, 5], ids=["data set", "loader"])
def test_the_keys_that_forward_names_are_side_inputs(case, batch_size):
    data = (
        DataLoader(as_dicts(case), batch_size) if batch_size else Subset(as_dicts(case), range(12))
    )
    result = evaluate(case.model, data, EPS, chunk_size=7)
    assert torch.equal(result.robust, case.distance > EPS)


def test_the_smallest_perturbation_is_the_closed_form(case):
    found = fw_plugins.smallest_perturbation(
        case.model, (case.x, case.y), side_inputs=case.side, chunk_size=7, batch_size=5, **QUICK
    )
    torch.testing.assert_close(found.distance, case.distance, rtol=2e-2, atol=1e-4)
    assert (margin_at(found.adversarial, case) > 0).all()


def test_every_draw_of_a_random_model_gets_its_samples_side_inputs(case):
    model = Noisy(case.model.weight.data)
    result = evaluate(model, (case.x, case.y), EPS, side_inputs=case.side, batch_size=50)
    is_clear = (case.distance - EPS).abs() > 0.002
    assert is_clear.sum() >= 10
    assert torch.equal(result.robust[is_clear], (case.distance > EPS)[is_clear])
    expected = float((case.distance > EPS).float().mean())
    assert result.metrics["attacked_mean_accuracy"] == pytest.approx(expected, abs=0.1)


# The attacks, alone and in both hosts


def in_core(kind, **settings):
    def attack(model, x, y, side):
        return kind(eps=EPS, **settings)(model, x, y, side_inputs=side).adversarial

    return attack


def in_torchattacks(kind, **settings):
    return lambda model, x, y, side: kind(model, eps=EPS, **settings)(x, y, side_inputs=side)


def in_art(kind, **settings):
    def attack(model, x, y, side):
        made = kind(art_classifier(model, x.shape[1:], 2), eps=EPS, **settings)
        return made.generate(x.numpy(), y.numpy(), side_inputs=side)

    return attack


def in_trainer(model, x, y, side):
    trainer = fw_plugins.AdversarialTrainer(model, eps=EPS, budget=Fixed(2))
    return trainer.perturb(x, y, side_inputs=side)


ATTACKS = {
    "SFW": in_core(fw_plugins.SFW, steps=5, batch_size=5),
    "ASFW": in_core(fw_plugins.ASFW, steps=10, batch_size=5),
    "torchattacks.SFW": in_torchattacks(torchattacks.SFW, steps=5),
    "torchattacks.ASFW": in_torchattacks(torchattacks.ASFW, steps=10),
    "torchattacks.FWAutoAttack": in_torchattacks(torchattacks.FWAutoAttack, effort="quick"),
    "torchattacks.FWMinimumNorm": in_torchattacks(torchattacks.FWMinimumNorm, effort="quick"),
    "art.SFW": in_art(art.StochasticFrankWolfe, max_iter=5, batch_size=5),
    "art.ASFW": in_art(art.AutoStochasticFrankWolfe, max_iter=10, batch_size=5),
    "art.FrankWolfeAutoAttack": in_art(art.FrankWolfeAutoAttack, effort="quick"),
    "perturb": in_trainer,
}


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_breaks_what_can_fall_and_keeps_the_side_inputs_from_harm(case, name):
    given = copy.deepcopy(case.side)
    examples = ATTACKS[name](Careless(case.model.weight.data), case.x, case.y, given)
    assert torch.equal(margin_at(examples, case) > 0, case.distance < EPS)
    assert torch.equal(given["attention_mask"], case.side["attention_mask"])
    assert given["prompt"] == case.side["prompt"]


@pytest.mark.parametrize("kind", [fw_plugins.SFW, fw_plugins.ASFW])
def test_an_attack_that_is_called_again_takes_the_new_side_inputs(case, kind):
    attack = kind(eps=EPS, steps=10)
    for rows in slice(6), slice(6, None):
        side = {name: own[rows] for name, own in case.side.items()}
        result = attack(case.model, case.x[rows], side_inputs=side)
        assert_close(result.margin, case.best_margin(EPS)[rows])


def test_torchattacks_chooses_its_targets_with_them(case):
    attack = torchattacks.SFW(case.model, eps=EPS, steps=5)
    attack.set_mode_targeted_least_likely(quiet=True)
    examples = attack(case.x, case.y, side_inputs=case.side)
    assert_close(margin_at(examples, case), case.best_margin(EPS))


# Training


def trainer_of(model, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return fw_plugins.AdversarialTrainer(model, optimizer, eps=EPS, budget=Fixed(2))


def test_a_step_descends_the_exact_robust_loss_of_each_batch(case):
    twin, trainer = copy.deepcopy(case.model), trainer_of(case.model, 0.1)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for rows in slice(6), slice(6, None):
        x, y, side = case.x[rows], case.y[rows], {key: own[rows] for key, own in case.side.items()}
        reach = EPS * side["attention_mask"].sum(1) * twin.weight.diff().abs().sum()
        loss = nn.functional.softplus(twin(x, **side).diff()[:, 0] * (1 - 2 * y) + reach).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.step(x, y, side_inputs=side) == pytest.approx(loss.item(), abs=1e-4)
        assert_close(case.model.weight, twin.weight)


@pytest.mark.filterwarnings("ignore::fw_plugins.FindingWarning")
def test_fit_reads_them_from_shuffled_dicts_and_from_the_validation_data(case):
    """The weights stay as they are, so that the closed form holds throughout."""
    shuffling = torch.Generator().manual_seed(0)
    loader = DataLoader(as_dicts(case), 5, shuffle=True, generator=shuffling)
    validation = DataLoader(as_dicts(case), 5)
    (epoch,) = trainer_of(case.model, 0.0).fit(loader, 1, validation=validation, progress=False)
    loss = nn.functional.softplus(case.best_margin(EPS)).mean()
    assert epoch.loss == pytest.approx(float(loss), abs=1e-4)
    assert epoch.accuracies.clean == 1
    assert epoch.accuracies.robust == pytest.approx(float((case.distance > EPS).float().mean()))


# Run folders


@pytest.mark.usefixtures("without_pages")
@pytest.mark.filterwarnings("error:.*searched again")
def test_an_interrupted_run_resumes_with_the_rows_that_are_left(case, tmp_path):
    def stop_after_one_chunk(model, inputs):
        if list(tmp_path.glob("chunks/*.safetensors")):
            raise KeyboardInterrupt

    def resume():
        side = copy.deepcopy(case.side)
        return run(case.model, (case.x, case.y), tmp_path, EPS, side_inputs=side)

    with register_module_forward_pre_hook(stop_after_one_chunk), pytest.raises(KeyboardInterrupt):
        resume()
    assert torch.equal(resume().robust, case.distance > EPS)
    stored = fw_plugins.load_evaluation(tmp_path)
    assert_close(stored.margin, margin_at(stored.adversarial, case))


@pytest.mark.usefixtures("without_pages")
def test_a_run_grows_by_samples_and_radii(case, tmp_path):
    first = {name: own[:6] for name, own in case.side.items()}
    run(case.model, (case.x[:6], case.y[:6]), tmp_path, EPS, side_inputs=first)
    radii = [0.01, EPS]
    result = run(case.model, (case.x, case.y), tmp_path, radii, side_inputs=case.side)
    assert torch.equal(result.unbroken_radii, (case.distance[:, None] > torch.tensor(radii)).sum(1))


@pytest.mark.parametrize("name", ["attention_mask", "prompt"])
@pytest.mark.usefixtures("without_pages")
def test_a_folder_refuses_a_side_input_that_differs_in_its_last_row(case, tmp_path, name):
    run(case.model, (case.x, case.y), tmp_path, EPS, side_inputs=case.side)
    other = copy.deepcopy(case.side)
    other[name][-1] = next(row for row in other[name] if str(row) != str(other[name][-1]))
    with pytest.raises(InputError, match="data"):
        run(case.model, (case.x, case.y), tmp_path, EPS, side_inputs=other)


# Refusals


class Holding(nn.Module):
    def __init__(self, model, mask):
        super().__init__()
        self.model = model
        self.register_buffer("mask", mask)

    def forward(self, tokens):
        return self.model(tokens, self.mask[: len(tokens)])


BY_POSITION = {
    "a closure": lambda model, mask: lambda x: model(x, mask),
    "a closure that cuts": lambda model, mask: lambda x: model(x, mask[: len(x)]),
    "a partial": lambda model, mask: partial(model, attention_mask=mask),
    "a buffer": Holding,
}
ENTRIES = {
    "evaluate": lambda model, x, y, side: evaluate(model, (x, y), EPS, side_inputs=side),
    "distances": lambda model, x, y, side: fw_plugins.smallest_perturbation(
        model, (x, y), side_inputs=side, **QUICK
    ),
} | {name: ATTACKS[name] for name in ("ASFW", "torchattacks.SFW", "art.SFW", "perturb")}


@pytest.mark.parametrize("batch_size", [None, 12])
@pytest.mark.parametrize("way", BY_POSITION)
def test_a_model_that_holds_a_mask_for_each_row_is_refused_with_the_remedy(way, batch_size):
    case = masked_problem(prompts=False)
    model = BY_POSITION[way](case.model, case.side["attention_mask"])
    with pytest.raises(InputError, match="side_inputs"):
        evaluate(model, (case.x, case.y), EPS, batch_size=batch_size)


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_notices_that_a_rows_position_matters(case, entry):
    model = Holding(case.model, case.side["attention_mask"])
    with pytest.raises(InputError, match=r"position.*side_inputs="):
        ENTRIES[entry](model, case.x, case.y, None)


def test_a_closure_is_noticed_though_most_of_its_rows_are_alike():
    case = masked_problem(60, prompts=False)
    mask = case.side["attention_mask"]
    mask[:-1] = 1
    with pytest.raises(InputError, match="position"):
        evaluate(lambda x: case.model(x, mask[: len(x)]), (case.x, case.y), EPS, batch_size=60)


MASK = torch.ones(12, 6)
UNFIT = {
    "none": (None, r"more than one input.*attention_mask.*side_inputs="),
    "no names": (MASK, "must name the model's arguments"),
    "a number as a name": ({0: MASK}, "must name the model's arguments"),
    "too few rows": ({"attention_mask": MASK[:5]}, "'attention_mask' needs a row.* 12 .*has 5"),
    "too many rows": ({"attention_mask": MASK, "prompt": ["as is"] * 13}, "'prompt'.*has 13"),
    "one for all": ({"attention_mask": MASK, "prompt": "twelve signs"}, "'prompt'.*partial"),
    "another name": ({"attention_mask": MASK, "lengths": MASK}, "no such side input.*lengths"),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_unfit_side_inputs_are_refused_in_plain_words(case, fault):
    side, words = UNFIT[fault]
    for entry in ENTRIES.values():
        with pytest.raises(InputError, match=words):
            entry(case.model, case.x, case.y, side)


def test_side_inputs_beside_a_loader_are_refused_since_its_order_may_change(case):
    loader = DataLoader(TensorDataset(case.x, case.y), 5, shuffle=True)
    with pytest.raises(InputError, match="give dicts"):
        evaluate(case.model, loader, EPS, side_inputs=case.side)


# Margins with any labels

WORDS = ["no", "yes"]


def lead_of_the_other_word(scores, words):
    return scores.diff()[:, 0] * torch.tensor([1 - 2 * WORDS.index(word) for word in words])


def says_the_other_word(scores, words):
    return [WORDS[best] != word for best, word in zip(scores.argmax(1), words, strict=True)]


def words_of(case):
    return [WORDS[label] for label in case.y]


@pytest.mark.parametrize("form", [list, np.array])
def test_labels_may_be_words(case, form):
    task, data = tasks.Margin(lead_of_the_other_word), (case.x, form(words_of(case)))
    result = evaluate(case.model, data, EPS, task=task, side_inputs=case.side, chunk_size=5)
    assert torch.equal(result.robust, case.distance > EPS)
    attack = fw_plugins.SFW(eps=EPS, steps=5, task=task, batch_size=5)
    assert_close(attack(case.model, *data, side_inputs=case.side).margin, case.best_margin(EPS))


@pytest.mark.parametrize("form", [list, torch.tensor, lambda boxes: {"boxes": boxes}])
def test_labels_may_be_lists_of_boxes_that_differ_in_length(form):
    """A box is found while its mean is above a half, and a change lowers that by eps at most."""
    x = 0.5 + 0.07 * torch.rand(9, 1, 1, generator=torch.Generator().manual_seed(0))
    x = x + torch.tensor([0.02, 0.01, 0.0])[:, None].expand(3, 4)
    boxes = [[[top, 0, top + 1, 2 + top] for top in range(1 + i % 3)] for i in range(9)]

    def faintest(images, labels):
        labels = [own["boxes"] if isinstance(own, dict) else own for own in labels]
        means = [
            torch.stack([image[a:c, b:d].mean() for a, b, c, d in own]).min()
            for image, own in zip(images, labels, strict=True)
        ]
        return 0.5 - torch.stack(means)

    data, task = (x, list(map(form, boxes))), tasks.Margin(faintest)
    result = evaluate(nn.Identity(), data, EPS, task=task, chunk_size=5)
    expected = faintest(x, boxes) + EPS < 0
    assert 0 < expected.sum() < 9
    assert torch.equal(result.robust, expected)


@pytest.mark.parametrize("shift", [100, -100])
def test_the_verdict_decides_whatever_the_sign_of_the_margin(case, shift):
    task = tasks.Margin(lambda *pair: lead_of_the_other_word(*pair) + shift, says_the_other_word)
    words = words_of(case)
    words[0] = WORDS[1 - case.y[0]]
    expected = (case.distance > EPS) & (torch.arange(12) > 0)
    result = evaluate(case.model, (case.x, words), EPS, task=task, side_inputs=case.side)
    assert result.correct.tolist() == [False] + [True] * 11
    assert torch.equal(result.robust, expected)
    assert not result.findings
    attack = fw_plugins.ASFW(eps=EPS, steps=10, task=task)
    assert torch.equal(attack(case.model, case.x, words, side_inputs=case.side).success, ~expected)


def test_a_verdict_that_is_never_met_leaves_every_sample(case):
    task = tasks.Margin(lead_of_the_other_word, lambda scores, words: [False] * len(words))
    result = evaluate(case.model, (case.x, words_of(case)), 0.2, task=task, side_inputs=case.side)
    assert result.robust_accuracy == 1


@pytest.mark.parametrize("is_wrong", [None, says_the_other_word])
@pytest.mark.usefixtures("without_pages")
def test_measures_are_taken_at_the_worst_case_and_survive_a_folder(case, tmp_path, is_wrong):
    measures = {"lead": lead_of_the_other_word, "errors": says_the_other_word}
    expected = {
        "clean_lead": -float(case.lead.mean()),
        "attacked_lead": float(case.best_margin(EPS).mean()),
        "clean_errors": 0,
        "attacked_errors": float((case.distance < EPS).float().mean()),
    }
    for _ in "begun", "resumed":
        task, data = tasks.Margin(lead_of_the_other_word, is_wrong, measures), words_of(case)
        settings = {"task": task, "side_inputs": case.side}
        result = run(case.model, (case.x, data), tmp_path, EPS, **settings)
        assert result.metrics == pytest.approx(expected, abs=1e-4)
    assert fw_plugins.load_evaluation(tmp_path).metrics == result.metrics


@pytest.mark.usefixtures("without_pages")
def test_a_folder_refuses_other_words(case, tmp_path):
    settings = {"task": tasks.Margin(lead_of_the_other_word), "side_inputs": case.side}
    words = words_of(case)
    run(case.model, (case.x, words), tmp_path, EPS, **settings)
    words[-1] = WORDS[1 - case.y[-1]]
    with pytest.raises(InputError, match="data"):
        run(case.model, (case.x, words), tmp_path, EPS, **settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"is_wrong": True}, "takes functions"),
        ({"measures": [says_the_other_word]}, "measures by name"),
        ({"is_wrong": lambda scores, words: scores > 0}, "one for each sample"),
        ({"measures": {"lead": lambda scores, words: scores.mean()}}, "one for each sample"),
    ],
)
def test_an_unfit_verdict_or_measure_is_refused(case, settings, words):
    data, task = (case.x, words_of(case)), partial(tasks.Margin, lead_of_the_other_word)
    with pytest.raises(InputError, match=words):
        evaluate(case.model, data, EPS, task=task(**settings), side_inputs=case.side)


def test_a_broken_samples_measures_are_taken_where_it_is_wrong():
    def is_wrong(output, y):
        return (output[:, 0] > 0.52) & (output[:, 0] < 0.598)

    task = fw_plugins.tasks.Margin(lambda output, y: output[:, 0], is_wrong, {"wrong": is_wrong})
    data = torch.full((2, 1), 0.5), torch.zeros(2)
    result = fw_plugins.evaluate(torch.nn.Identity(), data, 0.1, task=task, progress=False)
    assert (result.robust_accuracy, result.metrics["attacked_wrong"]) == (0, 1)


@pytest.mark.parametrize("model", [lambda x, attention_mask=None: x, lambda x, **others: x])
def test_a_mask_that_the_model_would_not_get_is_refused(model):
    batches = [{"x": torch.rand(4, 3), "mask": torch.ones(4, 3), "label": torch.zeros(4).long()}]
    with pytest.raises(fw_plugins.InputError, match="key 'mask' is none of the names"):
        fw_plugins.evaluate(model, batches, 0.1)
