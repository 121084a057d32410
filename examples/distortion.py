"""The training paper's Figure 1: robust models have a high distortion, and get it early."""

import copy

import torch
from matplotlib.figure import Figure
from paper import parser_of, setting_of

import fw_plugins
from fw_plugins.budgets import Fixed


class Distortions(fw_plugins.callbacks.Callback):
    def __init__(self):
        self.means = []

    def on_batch_end(self, trainer, batch):
        self.means.append(batch.distortion.mean())


args = parser_of(__doc__, "distortion.png").parse_args()
setting = setting_of(args)
figure = Figure(figsize=(9, 3.6), layout="constrained")
distributions, curves = figure.subplots(1, 2)

for steps in (2, 5, 10):
    robust, seen = copy.deepcopy(setting.standard), Distortions()
    trainer = setting.trainer(robust, Fixed(steps), callbacks=[seen])
    trainer.fit(setting.loader, 3, progress=not args.small)
    means = torch.stack(seen.means).cpu()
    curves.plot(torch.arange(1, len(means) + 1) / len(setting.loader), means, label=f"FW({steps})")
    print(f"FW({steps}) training: distortion {means[0]:.3f} at first, {means[-1]:.3f} at last")

trainer.fit(setting.loader, max(setting.epochs - 3, 1), progress=not args.small)
attack = fw_plugins.SFW(eps=setting.eps, steps=20)
for name, model in {"standard": setting.standard, "robust": robust}.items():
    distortion = attack(model, *setting.test).distortion.cpu()
    distributions.ecdf(distortion, label=name)
    print(f"FW(20) on the {name} model: median distortion {distortion.median():.3f}")

distributions.set(xlabel="distortion of FW(20)", ylabel="share of test samples")
curves.set(xlabel="epoch", ylabel="distortion of the training attack")
distributions.legend()
curves.legend()
figure.savefig(args.plot, dpi=100)
