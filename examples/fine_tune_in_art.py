"""Fine-tune a pretrained timm model from an ART config, then attack it. timm downloads 47 MB."""

from pathlib import Path

import numpy as np
import timm
import torch
from art.estimators.classification import PyTorchClassifier
from torch.utils.data import default_collate

import fw_plugins
from fw_integrations.art import AdversarialTrainerFWAdapt, AutoStochasticFrankWolfe

torch.manual_seed(0)
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
mean, std = (np.reshape(model.pretrained_cfg[key], (3, 1, 1)) for key in ("mean", "std"))
classifier = PyTorchClassifier(
    model,
    torch.nn.CrossEntropyLoss(),
    input_shape=(3, 32, 32),
    nb_classes=10,
    clip_values=(0, 1),
    preprocessing=(mean, std),
)

digits = fw_plugins.load_data("digits", model, size=32, n=84)
x, y = (part.numpy() for part in default_collate(list(digits)))

trainer = AdversarialTrainerFWAdapt.from_config(
    classifier, Path(__file__).parent / "recipes/art_finetune.yaml"
)
trainer.fit(x[20:], y[20:])

examples = AutoStochasticFrankWolfe(classifier, eps=4 / 255, max_iter=10).generate(x[:20], y[:20])
print(f"Accuracy under attack: {(classifier.predict(examples).argmax(1) == y[:20]).mean():.0%}")
