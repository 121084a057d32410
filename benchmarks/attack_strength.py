"""Images left unbroken by ASFW and by pyautoattack's APGD-CE, at equal steps."""

import argparse

from pyautoattack.autopgd_base import APGDAttack

from fw_integrations.torchattacks import ASFW
from reference import ROUGH, SMOOTH, Case, header, row

L1_IMAGES = 300
L1_EPS = {"cifar": 12.0, "mnist": 10.0}


def ours(case, steps, **settings):
    attack = ASFW(case.model, norm=case.norm, eps=case.eps, steps=steps, **settings)
    return case.unbroken(attack(case.x, case.y))


def apgd(case, steps):
    # For L1, the stronger schedule of shrinking radii that AutoAttack uses.
    attack = APGDAttack(case.model, steps, case.norm, eps=case.eps, use_largereps=case.norm == "L1")
    return case.unbroken(attack.perturb(case.x, case.y))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=SMOOTH + ROUGH)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--l1", action="store_true", help="attack in L1, not the model's own norm")
    parser.add_argument("--margin-share", type=float, default=0.5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    header("Model", "Images", "APGD", "ASFW", "ASFW's lead, points", device=args.device)
    leads = []
    for name in args.models:
        case = Case.load(name, L1_IMAGES if args.l1 else None, args.device)
        if args.l1:
            case.norm, case.eps = "L1", L1_EPS[name.split("_")[0]]
        is_stored = args.steps == 100 and not args.l1
        theirs = case.stored_unbroken(1) if is_stored else apgd(case, args.steps)
        unbroken = ours(case, args.steps, margin_share=args.margin_share)
        leads.append(100 * (theirs - unbroken) / len(case.x))
        row(name, len(case.x), theirs, unbroken, f"{leads[-1]:+.2f}")
    row("mean", "", "", "", f"{sum(leads) / len(leads):+.2f}")


if __name__ == "__main__":
    main()
