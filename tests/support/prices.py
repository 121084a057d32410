"""An estimate of what an operation takes on an H100, fitted to 80 timed passes of four networks."""

import torch
from torch.utils import _pytree as tree
from torch.utils.flop_counter import flop_registry

# Seconds on the device for one unit of each kind of work.
PRICES = {
    "kernel": 4.24e-6,
    "byte": 8.12e-13,
    "normalised value": 3.14e-12,
    "fp32 flop": 3.6e-14,
    "tf32 flop": 2.51e-15,
    "half flop": 1.25e-15,
    "fp32 byte": 1.77e-12,
    "tf32 byte": 3.08e-13,
    "half byte": 4.19e-13,
}
# Seconds on the host, read roughly from the same runs.
LAUNCH, CAPTURE, WAIT = 40e-6, 50e-3, 20e-6


def precision_of(name, tensors):
    """Say which unit a product runs on: "half", "tf32" or "fp32"."""
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
        return "half"
    switch = torch.backends.cudnn.conv if "convolution" in name else torch.backends.cuda.matmul
    return (
        "tf32" if switch.fp32_precision == "tf32" and tensors[0].dtype == torch.float32 else "fp32"
    )


def work_of(operation, args, kwargs, result):
    """Return how much of each kind of work one operation is."""
    name = operation.overloadpacket.__name__
    tensors = [
        leaf for leaf in tree.tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)
    ]
    # An expanded tensor is read once, and one that is changed in place is both read and written.
    size = sum(
        tensor.element_size()
        * torch.Size(
            n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step
        ).numel()
        for tensor in tensors
    )
    if "index" in name or name in ("gather", "embedding"):
        size = min(
            size, 3 * min(tensor.nbytes for tensor in tensors if tensor.nbytes >= size / 1000)
        )
    if (count := flop_registry.get(operation.overloadpacket)) is not None:
        unit = precision_of(name, tensors)
        return {
            "kernel": 1,
            f"{unit} flop": count(*args, **kwargs, out_val=result),
            f"{unit} byte": size,
        }
    if "batch_norm" in name:
        return {"kernel": 1, "normalised value": tensors[0].numel()}
    return {"kernel": 1, "byte": size}


def seconds_of(operation, args, kwargs, result):
    return sum(
        PRICES[kind] * amount for kind, amount in work_of(operation, args, kwargs, result).items()
    )
