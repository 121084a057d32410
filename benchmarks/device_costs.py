"""Launches and waits of the main jobs on the simulated accelerator, beside their rivals.

Name any of evaluation, attacks, training and command to run those parts alone.
"""

import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torchattacks

import fw_plugins
from fw_integrations.torchattacks import ASFW, SFW
from fw_plugins.cli.main import main
from reference import SHARED, Case, header, row

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from simulator import DEVICE, counts


def cost(work, *arguments, **options):
    counts.clear()
    result = work(*arguments, **options)
    return torch.tensor([counts["launches"], counts["waits"]]), result


def evaluation():
    case = Case.load("cifar_cnn", 2000)
    data, model = (case.x, case.y), case.model.to(DEVICE)
    spent, result = cost(fw_plugins.evaluate, model, data, case.eps, progress=False)
    outcome = f"{int(result.robust.sum())} unbroken, {result.passes / 2000:.1f} passes per image"
    row(f"evaluate: {outcome}", *spent.tolist())


def attacks():
    """The second batch that one attack object meets, at ten steps."""
    case = Case.load("deep_resnet20", 16, DEVICE)
    for kind in (torchattacks.PGD, torchattacks.APGD, SFW, ASFW):
        attack = kind(case.model, eps=case.eps, steps=10)
        attack(case.x[:8], case.y[:8])
        row(kind.__name__, *cost(attack, case.x[8:], case.y[8:])[0].tolist())


def training():
    """One more batch of fit, at two attack steps, and one batch without any attack."""
    case = Case.load("deep_resnet20", 4, DEVICE)
    model, batch = case.model.train(), (case.x, case.y)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, foreach=True)
    budget = fw_plugins.budgets.Fixed(2)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=case.eps, budget=budget)
    _, short, long = (cost(trainer.fit, [batch] * n, 1, progress=False)[0] for n in (12, 12, 22))
    row("A batch of fit", *((long - short) / 10).tolist())

    def plain():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(case.x), case.y).backward()
        optimizer.step()

    row("A batch with no attack", *cost(plain)[0].tolist())


def resnet20():
    return Case.load("deep_resnet20").model


def resnet32():
    return Case.load("deep_resnet32").model


def command():
    """The evaluate command, from its flags to its report."""
    with TemporaryDirectory() as folder:
        case, cifar = Case.load("deep_resnet20"), Path(folder, "cifar.npz")
        np.savez(cifar, x=case.x, y=case.y)
        for model, data, eps in [
            ("device_costs:resnet20", cifar, "4/255"),
            ("device_costs:resnet32", cifar, "8/255"),
            ("timm:resnet18.a1_in1k", SHARED / "data" / "imagenet_sample", "4/255"),
        ]:
            out = Path(folder, model.replace(":", " "))
            flags = {"model": model, "data": data, "eps": eps, "out": out, "device": DEVICE}
            with redirect_stdout(StringIO()):
                spent, _ = cost(main, ["evaluate", *(f"--{k}={v}" for k, v in flags.items())])
            result = fw_plugins.load_evaluation(out, examples=False)
            row(
                f"{model}: {int(result.robust.sum())} unbroken. {result.execution}", *spent.tolist()
            )


if __name__ == "__main__":
    header("Job", "Launches", "Waits")
    for part in (evaluation, attacks, training, command):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
