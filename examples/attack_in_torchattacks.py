"""ASFW in APGD's place, on a small network that is trained here."""

import torchattacks
from digits import accuracy, test_set, trained_network

import fw_plugins

fw_plugins.register("torchattacks")
model, (images, labels) = trained_network(), test_set()

print(f"{'clean':<14}{accuracy(model, images, labels):.1%}")
for kind in (torchattacks.APGD, torchattacks.SFW, torchattacks.ASFW, torchattacks.FWAutoAttack):
    examples = kind(model, eps=0.1)(images, labels)
    print(f"{kind.__name__:<14}{accuracy(model, examples, labels):.1%}")
