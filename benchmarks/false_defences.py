"""Images left unbroken behind false defences. The undefended model's count is the truth."""

import argparse

import torch
from pyautoattack.autopgd_base import APGDAttack

from defences import DEFENCES, Defended
from ensemble import ours
from reference import Case, header, row


def after_apgd(model, case):
    try:
        examples = APGDAttack(model, 100, case.norm, eps=case.eps).perturb(case.x, case.y)
    except RuntimeError:  # no gradient at all
        return "fails"
    with torch.no_grad():
        return int((model(examples).argmax(1) == case.y).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cifar_cnn")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--defences", nargs="+", default=["none", *DEFENCES])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    case = Case.load(args.model, args.images, args.device)
    header(
        "Defence", "Clean", "APGD-CE", "Ours", "Passes per image", "Findings", device=args.device
    )
    for name in args.defences:
        model = case.model if name == "none" else Defended(case.model, DEFENCES[name])
        results = [ours(case, model, seed) for seed in range(args.seeds)]
        unbroken = ", ".join(str(int(result.robust.sum())) for result in results)
        passes = ", ".join(str(result.passes // len(result)) for result in results)
        clean, findings = int(results[0].correct.sum()), ", ".join(results[0].finding_counts)
        row(name, clean, after_apgd(model, case), unbroken, passes, findings)


if __name__ == "__main__":
    main()
