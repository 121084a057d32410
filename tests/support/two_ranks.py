"""Trains under torchrun on data for which the two ranks, left alone, would choose other steps."""

import copy
import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fw_plugins
from fw_plugins.budgets import AdaptE, Auto
from fw_plugins.cli.main import main
from fw_plugins.training.keys import Recipe
from fw_plugins.training.recipes import optimizer_of

out = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)

# The first rank's inputs are all negative, where the first layer has no gradient.
model = nn.Sequential(nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
batches = [(0.2 + 0.5 * torch.rand(16, 8) - (1 - rank), torch.randint(2, (16,))) for _ in range(8)]
threat, budget = {"eps": 0.1, "bounds": (-1, 1)}, AdaptE(threshold=0.4)
alone = fw_plugins.SFW(**threat)(model, *batches[0]).distortion.mean() > budget.threshold

optimizer = fw_plugins.optim.SFW(model.parameters(), 0.01, radius=10)
trainer = fw_plugins.AdversarialTrainer(
    nn.parallel.DistributedDataParallel(model), optimizer, budget=budget, **threat
)
steps = []
model.register_forward_hook(
    lambda *_: steps.append(trainer.step_schedule.steps) if model.training else None
)
trainer.fit(batches, 3, validation=batches[0], out=out / "run", progress=False)
found = {"weights": copy.deepcopy(model.state_dict()), "steps": steps[:], "alone": bool(alone)}


def with_recipes(folder, epochs):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model[0].unused = nn.Linear(2, 2)  # a head that gets no gradient
    recipe = {"objective": "trades", "average": 0.9, "weight_perturbation": 0.01, "eps_ramp": 1}
    recipe["budget"] = Auto(4, check_every=2)
    model.insert(3, nn.Linear(8, 8))
    optimizer = optimizer_of(Recipe(spectral_lr=0.01), model)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, **threat, **recipe)
    trainer.fit(batches[:3], epochs, extra_data=batches[-1], out=out / folder, progress=False)
    return model.state_dict() | {"gains": torch.tensor(trainer.step_schedule.gains)}


with_recipes("broken", 1)
found |= {"resumed": with_recipes("broken", 2), "whole": with_recipes("whole", 2)}
torch.save(found, out / f"{rank}.pt")
flags = "--model networks:linear --data digits --n 40 --epochs 1 --eps 0.02 --test-samples 4"
assert main(["train", *flags.split(), "--out", str(out / "command")]) == 0
dist.barrier()
# While DistributedDataParallel holds the group, its threads run on and can abort the exit.
trainer = None
gc.collect()
dist.destroy_process_group()
