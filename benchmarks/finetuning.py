"""The shipped recipe for a pretrained model, on a small folder of CIFAR-10's images.

The model first learns the folder's classes without an attack, as a user's own would have.
Further flags, such as --model, go to both runs of `fw-plugins train`.
"""

import sys
import tarfile
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from fw_plugins.cli.main import main
from reference import SHARED

RECIPE = Path(__file__).parents[1] / "examples" / "recipes" / "timm_finetune.yaml"
CLASSES, IMAGES = ("automobile", "bird", "horse", "ship"), {"train": 100, "test": 25}


def write_folder(folder):
    taken = Counter()
    with tarfile.open(SHARED / "data" / "cifar10_jpeg.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            _, split, name, _ = Path(member.name).parts
            taken[split, name] += 1
            if name in CLASSES and taken[split, name] <= IMAGES[split]:
                archive.extract(member, folder, filter="data")
    return Path(folder, "cifar10")


with TemporaryDirectory() as folder:
    train = ["train", f"--config={RECIPE}", f"--data={write_folder(folder)}", "--size=64"]
    main([*train, *sys.argv[1:], "--eps=0", "--epochs=4", f"--out={folder}/plain"])
    main([*train, *sys.argv[1:], f"--weights={folder}/plain/best.pt", f"--out={folder}/robust"])
