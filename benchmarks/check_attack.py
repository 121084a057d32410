"""The binarization test on the reference models, for our ensemble and for torchattacks' PGD."""

import argparse

import torchattacks

import fw_plugins
from reference import MODELS, Case, header, row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=MODELS)
parser.add_argument("--images", type=int, default=40)
args = parser.parse_args()

header("Model", "Planted", "Random points", "Our ensemble", "PGD, 40 steps")
for name in args.models:
    case = Case.load(name, args.images)
    build = {"Linf": torchattacks.PGD, "L2": torchattacks.PGDL2}[case.norm]
    pgd = build(case.model, case.eps, alpha=case.eps / 4, steps=40)
    ours, theirs = (
        fw_plugins.check_attack(case.model, (case.x, case.y), case.eps, case.norm, attack, n=None)
        for attack in (None, pgd)
    )
    row(name, f"{ours.planted} of {ours.samples}", ours.found_by_chance, ours.found, theirs.found)
