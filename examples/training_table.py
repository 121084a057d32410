"""The training paper's Table 2: clean accuracy, accuracy under PGD-50, and training time.

Fixed Frank-Wolfe budgets stand in for the paper's PGD training. The standard model that every row
starts from is trained first, if its weights are missing. Repeat the command to resume.
"""

import copy
from pathlib import Path

import torch
import torchattacks
from paper import parser_of, setting_of

import fw_plugins
from fw_plugins.budgets import AdaptE, AdaptP, Auto, Fixed

BUDGETS = {
    "FW(10)": Fixed(10),
    "FW(5)": Fixed(5),
    "FW(3)": Fixed(3),
    "Adapt-E 10-2-0.94": AdaptE(steps=10, low_steps=2, threshold=0.94),
    "Adapt-E 10-3-0.92": AdaptE(steps=10, low_steps=3, threshold=0.92),
    "Adapt-E 10-2-0.91": AdaptE(steps=10, low_steps=2, threshold=0.91),
    "Adapt-P 5-2-0.91": AdaptP(steps=5, low_steps=2, threshold=0.91),
    "auto": Auto(),
}

parser = parser_of(__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/table"))
parser.add_argument("--rows", nargs="+", choices=BUDGETS, default=list(BUDGETS))
args = parser.parse_args()
setting = setting_of(args)


def accuracy_under_pgd(model):
    attack = torchattacks.PGD(model.eval(), setting.eps, 2.5 * setting.eps / 50, 50)
    right = [
        model(attack(x, y)).argmax(1).cpu() == y
        for x, y in zip(*(part.split(250) for part in setting.test), strict=True)
    ]
    return torch.cat(right).float().mean()


print("| Training | Clean | PGD-50 | Ensemble | Minutes |\n| --- | ---: | ---: | ---: | ---: |")
for name in args.rows:
    model = copy.deepcopy(setting.standard)
    out = args.out / f"{'digits' if args.small else 'cifar10'}-{args.levels:g}" / name
    trainer = setting.trainer(model, BUDGETS[name])
    history = trainer.fit(setting.loader, setting.epochs, out=out, progress=False)
    result = fw_plugins.evaluate(model, setting.test, setting.eps, progress=False)
    shares = result.clean_accuracy, accuracy_under_pgd(model), result.robust_accuracy
    minutes = sum(epoch.seconds for epoch in history) / 60
    print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} | {minutes:.3g} |")
