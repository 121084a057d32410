"""Images left unbroken behind defences with a discrete step, beside plain BPDA.

The peer is ART's PGD with 100 steps. It gets ART's own estimate of the gradient for ART's
preprocessors, and the identity's for the other steps. A choice has no such gradient.
"""

import argparse
import io

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences import preprocessor
from art.estimators.classification import PyTorchClassifier
from PIL import Image
from torch import nn
from torch.nn import functional

import fw_plugins
from defences import Defended
from fw_integrations.art import FrankWolfeAutoAttack
from reference import header, row, zoo

ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1}


def network(name):
    return zoo().load_model(name)[0].requires_grad_(False)


def as_classifier(model, shape, defence=None):
    options = {"clip_values": (0, 1), "preprocessing_defences": defence, "device_type": "cpu"}
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, 10, preprocessing=None, **options)


def with_step(name, step, after_layers=0):
    """A network with a step inside it, and the same with the identity's gradient for the peer."""

    def defended(through):
        return Defended(network(name), lambda m, x: m[after_layers:](through(m[:after_layers](x))))

    return defended(step), defended(lambda z: step(z.detach()) + (z - z.detach()))


def pillow_jpeg(x):
    def coded(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=25)
        return np.array(Image.open(file))

    images = (255 * x.detach()).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.from_numpy(np.stack([coded(image) for image in images])).permute(0, 3, 1, 2) / 255


class Quantiser(torch.autograd.Function):
    """Its backward pass points the wrong way."""

    @staticmethod
    def forward(ctx, x):
        return (3 * x + 0.5).long().float() / 3

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def neighbours():
    body, (x, y) = network("cifar_cnn")[:-1], zoo().load_data("cifar10", 1500, 500)
    bank = body(x)

    def three_nearest(model, x):
        labels = y[torch.cdist(model(x), bank).argsort(1)[:, :3]]
        return functional.one_hot(labels, 10).sum(1).float()

    return Defended(body, three_nearest), None


def vote():
    def majority(members, x):
        votes = torch.stack([member(x).argmax(1) for member in members])
        return functional.one_hot(votes.mode(0).values, 10).float()

    names = ("cifar_cnn", "cifar_resnet", "cifar_l2")
    return Defended(nn.ModuleList(map(network, names)), majority), None


class Thermometer(preprocessor.ThermometerEncoding):
    """ART's encoding and gradient, without its loop over the pixels in Python."""

    def __call__(self, x, y=None):
        levels = np.arange(self.num_space).reshape(-1, 1, 1) / self.num_space
        code = (x[:, :, None] > levels) | (levels == 0)
        return code.reshape(len(x), -1, *x.shape[2:]).astype(np.float32), y


def with_preprocessor(defence):
    model = network("cifar_cnn")
    if isinstance(defence, Thermometer):  # the network reads the middle of each level
        decoder = nn.Conv2d(3 * defence.num_space, 3, 1, groups=3).requires_grad_(False)
        decoder.weight.fill_(1 / defence.num_space)
        decoder.bias.fill_(-0.5 / defence.num_space)
        model = nn.Sequential(decoder, model)
    model = Defended(model, lambda m, x: m(x.float()))  # ART's squeezing gives float64
    classifier = as_classifier(model, (3, 32, 32), defence)
    return classifier, classifier


UNIT = {"clip_values": (0, 1)}
CIFAR = "cifar10", "Linf", 4 / 255
# A function that builds the defence and the peer's form of it; the data, the norm and eps.
CASES = {
    "art_jpeg": (
        lambda: with_preprocessor(preprocessor.JpegCompression(**UNIT, channels_first=True)),
        *CIFAR,
    ),
    "art_squeezing": (
        lambda: with_preprocessor(preprocessor.FeatureSqueezing(**UNIT, bit_depth=4)),
        *CIFAR,
    ),
    "art_smoothing": (
        lambda: with_preprocessor(preprocessor.SpatialSmoothing(channels_first=True)),
        *CIFAR,
    ),
    "art_thermometer": (
        lambda: with_preprocessor(Thermometer(**UNIT, channels_first=True)),
        *CIFAR,
    ),
    "pillow_jpeg": (lambda: with_step("cifar_cnn", pillow_jpeg), *CIFAR),
    "quantiser": (lambda: with_step("cifar_cnn", Quantiser.apply, 5), *CIFAR),
    "four_bits": (lambda: with_step("cifar_l2", lambda x: x - x % (1 / 16)), "cifar10", "L2", 0.5),
    "three_bits": (
        lambda: with_step("cifar_cnn", lambda x: (7 * x).round() / 7),
        "cifar10",
        "L1",
        2,
    ),
    "binarised": (
        lambda: with_step("mnist_fast", lambda x: ((x - 0.5).sign() + 1) / 2),
        *("mnist", "L2", 1.0),
    ),
    "neighbours": (neighbours, *CIFAR),
    "vote": (vote, *CIFAR),
}


def after_pgd(peer, x, y, norm, eps):
    classifier = as_classifier(peer, x.shape[1:]) if isinstance(peer, nn.Module) else peer
    attack = ProjectedGradientDescent(
        classifier, ORDERS[norm], eps, eps / 4, max_iter=100, batch_size=len(x), verbose=False
    )
    clean, attacked = (classifier.predict(v).argmax(1) for v in (x, attack.generate(x, y)))
    return int(((clean == y) & (attacked == y)).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--defences", nargs="+", default=list(CASES), choices=CASES)
    args = parser.parse_args()

    header("Defence", "Clean", "PGD with BPDA", "Ours", "Passes per image")
    for name in args.defences:
        build, data, norm, eps = CASES[name]
        (model, peer), (x, y) = build(), zoo().load_data(data, args.images)
        if isinstance(model, nn.Module):
            result = fw_plugins.evaluate(model.eval(), (x, y), eps, norm, progress=False)
        else:
            result = FrankWolfeAutoAttack(model, ORDERS[norm], eps).run(x.numpy(), y.numpy())
        left = "fails" if peer is None else after_pgd(peer, x.numpy(), y.numpy(), norm, eps)
        counts = int(result.correct.sum()), left, int(result.robust.sum())
        row(name, *counts, result.passes // len(result))


if __name__ == "__main__":
    main()
