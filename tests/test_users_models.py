"""Models with habits of their own are neither changed nor misread."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import InputError, budgets, tasks
from fw_plugins.checks.gate import reasons_to_fail


def evaluate(*arguments, **settings):
    return fw_plugins.evaluate(*arguments, effort="quick", progress=False, **settings)


class Toolkit(nn.Linear):
    def train(self, trainer=None, **settings):
        raise AssertionError("a training job was started")


@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential, lambda m: lambda x: m(x)])
def test_a_train_that_starts_a_job_is_never_called(wrap):
    model, x = Toolkit(6, 3), torch.rand(8, 6)
    assert evaluate(wrap(model), (x, model(x).argmax(1)), 0.05).clean_accuracy == 1
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = fw_plugins.AdversarialTrainer(
        nn.Sequential(model), optimizer, budget=budgets.Fixed(1)
    )
    assert trainer.step(x, torch.zeros(8).long()) > 0
    assert model.training


@pytest.mark.parametrize("last", [True, False])
def test_a_model_that_switches_autograd_is_evaluated(last):
    layer, x = nn.Linear(30, 4), torch.rand(24, 30)

    def model(x):
        torch.set_grad_enabled(True)
        scores = layer(x)
        torch.set_grad_enabled(last)
        return scores

    labels = layer(x).argmax(1)
    assert evaluate(model, (x, labels), 0.03).robust.equal(
        evaluate(layer, (x, labels), 0.03).robust
    )
    assert torch.is_grad_enabled()


SWITCHES = """
import os, torch
from fw_plugins.models.precision import full_precision
b = torch.backends
owners = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv

def state():
    found, own = [], b.fp32_precision
    for above in (own, "ieee", "tf32", own):
        b.fp32_precision = above
        found += [owner.fp32_precision for owner in owners]
    return found

for line in (
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(line)
    before = state()
    for device, own in ("cuda", owners[:3]), ("cpu", owners[3:]):
        with full_precision(torch.device(device)):
            assert {owner.fp32_precision for owner in own} <= {"ieee", "none"}, line
        assert state() == before, line
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_the_tf32_switches_are_restored_with_what_they_follow():
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)


class WithAuxiliaryHead(nn.Module):
    def __init__(self, packed):
        super().__init__()
        self.main, self.other, self.packed = nn.Linear(4, 3), nn.Linear(4, 3), packed

    def forward(self, x):
        return self.packed(self.main(x), self.other(x), x) if self.training else self.main(x)


@pytest.mark.parametrize(
    "packed",
    [
        lambda main, other, x: {"logits": main, "aux_logits": other},
        lambda main, other, x: {"aux": other, "out": main},
        lambda main, other, x: (x, main, other),
    ],
)
def test_the_main_head_is_trained_whatever_train_mode_adds(packed):
    model = WithAuxiliaryHead(packed)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, budget=budgets.Fixed(1))
    trainer.step(torch.rand(4, 4), torch.arange(4) % 3)
    assert model.main.weight.grad.any()
    assert model.other.weight.grad is None


def test_an_output_of_the_wrong_shape_is_refused_within_a_few_passes():
    seen = []

    def model(x):
        seen.append(len(x))
        return x[:, None].expand(-1, 3, -1)

    with pytest.raises(InputError, match="samples, classes"):
        evaluate(model, (torch.rand(200, 5), torch.zeros(200).long()), 0.1)
    assert sum(seen) < 30


def test_waveforms_of_different_lengths_are_told_to_be_padded():
    waves = [torch.rand(1, length) for length in (80, 90, 100)]
    with pytest.raises(InputError, match="pad sequences"):
        evaluate(nn.Flatten(), (waves, [0, 1, 0]), 0.1)


@pytest.mark.parametrize(
    "task", [tasks.Regression([20.0, 0.3]), tasks.Regression([0.4, 0.3], relative=True)]
)
def test_the_worst_error_is_in_the_outputs_units(task):
    model, x = nn.Linear(2, 2, bias=False), torch.full((4, 2), 0.5)
    model.weight.data = torch.tensor([[100.0, 0], [0, 2]])
    result = evaluate(model, (x, model(x).detach()), 0.1, "L2", task=task)
    assert result.metrics["worst_error"] == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("task", [tasks.Segmentation(), tasks.MultiLabel()])
def test_a_model_with_one_answer_passes_no_gate(task):
    x, y = torch.rand(20, 1, 4, 4), torch.zeros(20, 4, 4).long()
    y[0, 0, 0] = 1
    y = y if task.is_graded else y.flatten(1)
    result = evaluate(lambda x: (x[:, 0] - 9).view(-1, *y.shape[1:]), (x, y), 0.03, task=task)
    assert result.robust_accuracy > 0.9
    assert "same answer everywhere" in reasons_to_fail(result, 0.9)[0]


def test_a_curve_credits_each_break_to_the_stage_that_first_found_it():
    model, x = nn.Linear(20, 3), torch.rand(40, 20)
    data = x, model(x).argmax(1)
    curve, single = (evaluate(model, data, eps) for eps in ([0.02, 0.05, 0.1], 0.1))
    assert curve.broken_by == single.broken_by
    assert curve.stages["cross-entropy"].broken > 0


def test_evaluate_takes_arts_estimators_with_their_clip_values():
    from art.estimators.regression.pytorch import PyTorchRegressor

    line, x = nn.Linear(6, 1), 20 + 60 * torch.rand(20, 6)
    errors = torch.linspace(0, 0.3, 20)
    exact = errors + 0.05 * line.weight.abs().sum() <= 0.2
    regressor = PyTorchRegressor(line, nn.MSELoss(), (6,), clip_values=(0, 100))
    data = x, line(x).detach()[:, 0] + errors
    assert evaluate(regressor, data, 0.05, task=tasks.Regression(0.2)).robust.equal(exact)


def test_the_hosts_take_their_own_spellings():
    from art.estimators.classification import PyTorchClassifier

    from fw_integrations.art import AdversarialTrainerFWAdapt
    from fw_integrations.torchattacks import ASFW

    model, x = nn.Linear(4, 3), torch.rand(2, 4)
    assert ASFW(model, verbose=0)(x, torch.arange(2)).shape == x.shape
    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), (4,), 3)
    config = {"eps_step": "2/255", "num_random_init": 1, "optimizer": "sgd"}
    assert AdversarialTrainerFWAdapt.from_config(classifier, config).eps_step == 2 / 255


@pytest.fixture
def segmenter(tmp_path):
    import transformers

    sizes = {
        name: [1]
        for name in ("depths", "sr_ratios", "strides", "num_attention_heads", "mlp_ratios")
    }
    sizes |= {"hidden_sizes": [4], "patch_sizes": [3], "decoder_hidden_size": 4}
    config = transformers.SegformerConfig(num_encoder_blocks=1, num_labels=3, **sizes)
    transformers.SegformerForSemanticSegmentation(config).half().save_pretrained(tmp_path)
    size = {"height": 8, "width": 8}
    processor = transformers.SegformerImageProcessor(size=size, do_reduce_labels=True)
    processor.save_pretrained(tmp_path)
    return tmp_path, processor


def test_a_half_precision_segmenter_gets_its_masks_as_its_processor_says(segmenter):
    from PIL import Image

    folder, processor = segmenter
    image = Image.new("RGB", (8, 8), "grey")
    mask = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8) % 4)
    task = tasks.Segmentation(ignore_index=255)
    result = evaluate(
        fw_plugins.load_model(f"hf:{folder}", task=task), ([image], [mask]), 0.01, task=task
    )
    expected = processor(images=image, segmentation_maps=mask, return_tensors="pt")["labels"]
    assert result.labels.long().equal(expected.where(expected != 255, -1))
