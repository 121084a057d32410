"""The training paper's Figure 2: robust accuracy against time, over K1, K0 and r.

Fixed Frank-Wolfe budgets stand in for the paper's PGD. Repeat the command to resume.
"""

import copy
from dataclasses import asdict
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure
from paper import parser_of, setting_of

import fw_plugins
from fw_plugins.budgets import AdaptE, AdaptP, Auto, Fixed

parser = parser_of(__doc__, "sweep.png")
parser.add_argument("--out", type=Path, default=Path("runs/sweep"))
args = parser.parse_args()
setting = setting_of(args)

grid = (4, 5, 7, 10), (1, 2, 3), (0.91, 0.92, 0.93, 0.94, 0.95, 0.96)
grid, fixed = (((4,), (1, 2), (0.91,)), (1, 4)) if args.small else (grid, (*range(1, 8), 10))
families = {"fixed": [Fixed(steps) for steps in fixed], "auto": [Auto()]} | {
    kind.name: [kind(steps=k1, low_steps=k0, threshold=r) for k1, k0, r in product(*grid)]
    for kind in (AdaptE, AdaptP)
}


def measured(budget):
    """Minutes, and the last epoch's robust accuracy."""
    name = "-".join(map(str, (budget.name, *asdict(budget).values())))
    out = args.out / f"{'digits' if args.small else 'cifar10'}-{args.levels:g}" / name
    model = copy.deepcopy(setting.standard)
    trainer = setting.trainer(model, budget)
    history = trainer.fit(setting.loader, setting.epochs, out=out, progress=not args.small)
    result = fw_plugins.evaluate(model, setting.test, setting.eps, effort="quick", progress=False)
    minutes = sum(epoch.seconds for epoch in history) / 60
    print(f"{budget}: {result.robust_accuracy:.1%} robust in {minutes:.3g} minutes")
    return minutes, 100 * result.robust_accuracy


figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
for family, budgets in families.items():
    front = []  # the runs that beat every quicker one
    for minutes, robust in sorted(map(measured, budgets)):
        if not front or robust > front[-1][1]:
            front.append((minutes, robust))
    axes.plot(*zip(*front, strict=True), "o-", label=family)
axes.set(xlabel="training time, minutes", ylabel="robust accuracy, %")
axes.legend()
figure.savefig(args.plot, dpi=100)
