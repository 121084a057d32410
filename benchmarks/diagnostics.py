"""What `diagnose` says of a masked model and its original, and of plain and adversarial twins."""

import torch

import fw_plugins
from reference import Case, header, row
from training import Shuffled, cifar10, network

EPS, EPOCHS = 8 / 255, 2


def show(name, model, data, eps):
    found = fw_plugins.diagnose(model, data, eps, progress=False)
    shares = f"{found.square_wins:.0%}", f"{found.no_gradient_share:.0%}"
    row(name, f"{found.distortion.mean():.3f}", *shares, found.verdict.partition(".")[0])


def main():
    header("Model", "Distortion", "Square wins", "No usable gradient", "Verdict")
    for name in ("cifar_cnn", "cifar_masked"):
        case = Case.load(name)
        show(name, case.model, (case.x, case.y), case.eps)
    train, test = cifar10()
    for name, eps in {"plain twin": 0.0, "adversarial twin": EPS}.items():
        torch.manual_seed(0)
        model = network(3, 32)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
        trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=eps, budget="adapt-e")
        trainer.fit(Shuffled(*train), EPOCHS, progress=False)
        show(name, model, test, EPS)


if __name__ == "__main__":
    main()
