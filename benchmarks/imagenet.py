"""ASFW on timm's pretrained ResNet-18, with 100 ImageNet images."""

import timm
import torch
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torchvision.datasets import ImageFolder

from fw_integrations.torchattacks import ASFW
from reference import SHARED, header, row, timed


def pretrained():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return model, resolve_model_data_config(model)


def load_sample(config, count=100):
    folder = ImageFolder(SHARED / "data" / "imagenet_sample", create_transform(**config))
    wordnet_ids = list(ImageNetInfo().label_names())
    images, indices = zip(*(folder[index] for index in range(count)), strict=True)
    labels = [wordnet_ids.index(folder.classes[index]) for index in indices]
    return torch.stack(images), torch.tensor(labels)


def main():
    model, config = pretrained()
    x, y = load_sample(config)
    with torch.no_grad():
        clean = int((model(x).argmax(1) == y).sum())
    attack = ASFW(model, eps=4 / 255, batch_size=32)
    attack.set_normalization_used(config["mean"], config["std"])
    result, seconds = timed(attack.run, x, y)
    header("Images", "Clean", "Unbroken", "Seconds")
    row(len(x), clean, int((~result.success).sum()), f"{seconds:.0f}")


if __name__ == "__main__":
    main()
