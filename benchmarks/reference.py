"""The reference models and data, which are not ours to distribute, and table printing.

They lie in a folder `shared` beside the checkout, or wherever FW_PLUGINS_SHARED points.
"""

import os
import platform
import runpy
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

SHARED = Path(os.environ.get("FW_PLUGINS_SHARED", Path(__file__).resolve().parents[2] / "shared"))
SMOOTH = ("cifar_cnn", "cifar_resnet", "cifar_bn", "cifar_l2")
ROUGH = ("mnist_fast", "mnist_trades")
MODELS = (*SMOOTH, *ROUGH, "cifar_masked")
# These have no stored run of AutoAttack, which would take hours.
DEEP = {"deep_resnet20": 200, "deep_resnet32": 200, "deep_dverge": 100}


@cache
def zoo():
    if not (SHARED / "zoo.py").exists():
        raise SystemExit(f"No reference models in {SHARED}. Point FW_PLUGINS_SHARED at them.")
    return SimpleNamespace(**runpy.run_path(str(SHARED / "zoo.py")))


@dataclass
class Case:
    """A model, its threat, and the first images of its stored AutoAttack run."""

    model: torch.nn.Module
    x: torch.Tensor
    y: torch.Tensor
    norm: str
    eps: float
    stored: dict
    first: int = 0

    @classmethod
    def load(cls, name, count=None, device="cpu", first=0):
        model, card = zoo().load_model(name)
        stored = {"images": DEEP[name]} if name in DEEP else zoo().load_reference(name)
        x, y = zoo().load_data(card["dataset"], count or stored["images"], first)
        placed = model.to(device), x.to(device), y.to(device)
        return cls(*placed, card["norm"], card["eps"], stored, first)

    def stored_unbroken(self, stages=None):
        """The images left after the stored run's first `stages` stages."""
        fallen = [self.stored["misclassified"]]
        fallen += [stage["broken"] for stage in self.stored["stages"][:stages]]
        return len(self.x) - sum(index < len(self.x) for part in fallen for index in part)

    def stored_passes(self):
        return sum(stage["forwards"] + stage["backwards"] for stage in self.stored["stages"])

    @torch.no_grad()
    def unbroken(self, examples):
        """Counted here, not taken from the attack."""
        examples = torch.as_tensor(examples).to(self.x)
        order = {"Linf": torch.inf, "L2": 2, "L1": 1}[self.norm]
        allowed = (examples - self.x).flatten(1).double().norm(order, dim=1) <= self.eps * 1.001
        allowed &= (examples.flatten(1).amin(1) >= 0) & (examples.flatten(1).amax(1) <= 1)
        correct = self.model(self.x).argmax(1) == self.y
        fooled = self.model(examples).argmax(1) != self.y
        return int((correct & ~(fooled & allowed)).sum())


class Counted(torch.nn.Module):
    """Counts a model's passes: one image, forward or backward."""

    def __init__(self, model):
        super().__init__()
        self.model, self.passes, self.calls = model, 0, 0

    def forward(self, x):
        logits, self.calls = self.model(x), self.calls + 1
        self._count(logits)
        if logits.requires_grad:
            logits.register_hook(self._count)
        return logits

    def _count(self, rows):
        self.passes += len(rows)


class Stopwatch(torch.nn.Module):
    """Adds up the time inside a model, forward and backward."""

    def __init__(self, model):
        super().__init__()
        self.model, self.seconds = model, 0.0

    def forward(self, x):
        self._start()
        logits = self.model(x)
        self._stop()
        if logits.requires_grad:
            logits.register_hook(self._start)
            x.register_hook(self._stop)
        return logits

    def _start(self, *_):
        self._began = clock()

    def _stop(self, *_):
        self.seconds += clock() - self._began


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(function, *args, **kwargs):
    start = clock()
    result = function(*args, **kwargs)
    return result, clock() - start


def row(*cells):
    print(
        "|", " | ".join(f"{c:,}" if isinstance(c, int) else str(c) for c in cells), "|", flush=True
    )


def header(*names, device="cpu"):
    hardware = torch.cuda.get_device_name(device) if "cuda" in device else platform.machine()
    print(f"\ntorch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads\n")
    row(*names)
    row(*["---"] * len(names))
