"""The one place that knows older formats. Whatever is read from disk passes through ``migrated``.

Releases 0.1 and 0.2 both wrote format 1, and the files of 0.1 lack some of its entries. Release 0.3
wrote format 2. A change to any format raises ``FORMAT_VERSION``, and adds a step for each kind of
file that it touches. The step fills in what the file lacks, so that no other code need ask.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open

from fw_plugins.errors import InputError
from fw_plugins.settings.values import number

FORMAT_VERSION = 3

FileKind = Literal["manifest", "chunk", "state", "checkpoint", "history"]
Content = dict[str, Any]

STAGES_OF_FORMAT_1 = {
    "opening": "cross-entropy",
    "pairs": "targeted",
    "restarts": "random restarts",
    "reversal": "reversed gradient",
    "surrogates": "surrogate gradient",
    "square": "square search",
    "coordinates": "coordinate search",
    "rays": "label-only search",
    "trees": "exact solver",
    "secants": "finite differences",
}


def migrated(kind: FileKind, content: Mapping[str, Any], path: Path | None = None) -> Content:
    """Return the content of a stored file in today's format.

    Args:
        kind: What the file is. A "state" is that of a chunk which was still being attacked.
        content: Its content. Without a ``format_version`` it is taken to be in today's format.
        path: The file, if it is one. A step may need the other files of its folder.

    Raises:
        InputError: If a newer release wrote the file.
    """
    version = content.get("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        name = path or "This state"
        raise InputError(f"{name} has the newer format {version}. Upgrade fw-plugins to open it.")
    result = dict(content)
    for old in range(int(version), FORMAT_VERSION):
        if kind in STEPS[old]:
            result = STEPS[old][kind](result, path or Path())
    return result | {"format_version": FORMAT_VERSION}


def _manifest_from_1(manifest: Content, path: Path) -> Content:
    """Format 1 names no search, so none of its unbroken samples is taken for granted again."""
    absent: Content = {"id": None, "about": {}, "class_names": {}, "eps_texts": {}, "probe": None}
    manifest = absent | manifest | {"search": None, "growth": None, "scales": {}, "columns": []}
    manifest.pop("first_effort", None)
    identity = manifest["identity"]
    if identity["kind"] == "training":  # the budget "auto" had no warm starts
        warm_start = False if identity["budget"] == "auto" else None
        manifest["identity"] = {"warm_start": warm_start} | identity
    return manifest | _threat_words_from_1(_variant_of(identity, path))


def _variant_of(identity: Content, path: Path) -> str:
    """Return the text, such as "top-2, L2 0.5 and ", by which formats 1 and 2 name a threat."""
    chunk = path.parent / "chunks" / "000000.safetensors"
    if "threat" in identity or "data" in identity or not chunk.exists():
        return identity.get("threat") or ""
    # A result that release 0.2 saved from memory has it only in its chunk.
    with suppress(SafetensorError), safe_open(chunk, "pt") as file:
        return str(json.loads(file.metadata()["facts"]).get("variant", ""))
    return ""  # reading that chunk will say that it is damaged


def _threat_words_from_1(variant: str) -> Content:
    """Release 0.2 recorded the goal and the scale only as words such as "top-2, scale #1f, "."""
    goals = {
        r"top-(\d+)": r"push the label out of the top \1",
        r"towards class (\d+)": r"reach class \1",
        r"chosen targets": "reach each sample's own target class",
        r"class (\d+) rejects": r"avoid the reject class \1",
    }
    found = [
        match.expand(words) for old, words in goals.items() if (match := re.search(old, variant))
    ]
    scale = "release 0.2 did not record them" if "scale #" in variant else ""
    return {"goal_words": " and ".join(found), "scale_words": scale}


def _chunk_from_1(chunk: Content, path: Path) -> Content:
    """Release 0.1 had no audit, so each of its unbroken samples counts as spared."""
    tensors = dict(chunk["tensors"])
    tensors["unbroken_radii"] = tensors.pop("withstood")
    unbroken = int((tensors["unbroken_radii"] == len(chunk["radii"])).sum())
    absent: Content = {
        "run": None,
        "variant": "",
        "digests": [],
        "held_against": [],
        "effort": None,
    }
    chunk = absent | {"audits": [[unbroken, 0, 0, unbroken]]} | chunk
    # A sample whose label is its target had no margin, and was counted as robust.
    counted = ~tensors["margin"].isneginf()
    if target := re.search(r"towards class (\d+)", chunk["variant"]):
        counted = tensors["labels"] != int(target[1])
    elif "chosen targets" not in chunk["variant"]:
        counted = torch.ones_like(counted)
    tensors["counted"], tensors["proved"] = counted, torch.zeros_like(counted)
    tensors["worst_prediction"] = tensors["margin"].new_zeros(len(counted), 0)
    return chunk | {
        "run": chunk["run"] and chunk["run"].split()[0],
        "number": chunk["run"] and int(chunk["run"].split()[1]),
        "search": None,
        "execution": None,
        "autoattack": None,
        "task": {"name": "classification"},
        "broken_by": [STAGES_OF_FORMAT_1.get(name, name) for name in chunk["broken_by"]],
        "stages": {STAGES_OF_FORMAT_1.get(n, n): cost for n, cost in chunk["stages"].items()},
        "tensors": tensors,
    }


def _state_from_1(state: Content, path: Path) -> Content:
    """Keep the verified examples of a chunk that release 0.2 was attacking, and drop its search."""
    run, place, _, _, radii, effort = state["owner"]
    group = state["group"]
    best, labels = group["nearest"], group["known"]["labels"]
    is_broken = best["fooled"] > 0.5
    tensors = {
        "labels": labels,
        "prediction": group["prediction"],
        "withstood": torch.where(is_broken, group["withstood"].clamp_max(0), len(radii)),
        "adversarial": best["examples"],
        "adversarial_prediction": best["prediction"],
        "margin": best["margin"],
        "distance": best["distance"],
        "shown": labels[:0],
        "shown_clean": best["examples"][:0],
    }
    chunk = {
        "run": run and f"{run} {place}",
        "norm": group["known"]["norm"],
        "radii": radii,
        "effort": effort,
        "classes": group["known"]["leads"].shape[1],
        "broken_by": group["broken_by"],
        "stages": group["costs"],
        "doubts": group["doubts"],
        "names": [""] * len(labels),
        "tensors": tensors,
    }
    return _chunk_from_1(chunk, path) | {"state": None}


def _checkpoint_from_1(checkpoint: Content, path: Path) -> Content:
    """A run of format 1 is already at its full radius, and has no figures from before it began."""
    if "history" not in checkpoint:  # best.pt
        return checkpoint
    absent: Content = {"batches": 0, "fallback": None, "setup": {}, "before": None}
    absent |= {"rate_factor": 1.0, "reference weights": None}
    absent["radius"] = {"share": 1.0, "pooled": None}
    absent["starts"] = {"keys": None, "moves": None, "is_useful": True}
    checkpoint = absent | checkpoint
    if checkpoint["fallback"] is not None:
        checkpoint["fallback"] = {"share": 1.0, "skill": 0.0} | checkpoint["fallback"]
    return checkpoint


def _history_from_1(history: Content, path: Path) -> Content:
    absent = {"events": [], "eps_share": 1.0, "is_constant": False}
    epochs = [absent | epoch for epoch in history["epochs"]]
    return {"shortcomings": [], "comparison": None} | history | {"epochs": epochs}


def _manifest_from_2(manifest: Content, path: Path) -> Content:
    """Format 2 has the threat as one text, and None for a setting that is not in use."""
    identity = dict(manifest["identity"])
    *marks, union = _variant_of(identity, path).split(", ")
    named = dict(
        mark.split(" ", 1) for mark in marks if mark.startswith(("scale ", "constraints "))
    )
    other_norms = [[norm, number(eps)] for norm, eps in re.findall(r"(\w+) (\S+) and ", union)]
    threat = {
        "norm": identity["norm"],
        "other_norms": identity.get("other norms") or other_norms,
        "bounds": identity.get("bounds"),
        "normalization": identity.get("normalization"),
        "goal_marks": [mark for mark in marks if mark.split()[0] not in named],
        "scale_mark": named.get("scale", ""),
        "constraints_mark": named.get("constraints", ""),
        **{name: manifest[name] for name in ("goal_words", "scale_words", "scales", "eps_texts")},
    }
    if identity["kind"] == "training":
        unused: Content = {"c": 2.0, "lr_warmup": 0.0, "augment": "none"}
        unused |= {"head_only": False} if "batch_size" in identity else {}  # which is a recipe's
        identity |= {name: value for name, value in unused.items() if identity.get(name) is None}
    elif others := identity.get("other settings"):  # a table's columns are a part of the search now
        others = {name: value for name, value in others.items() if name != "constraints"}
        identity["other settings"] = others or None
    return manifest | {
        "identity": identity,
        "threat": threat,
        "id": manifest["id"] or "",
        "search": manifest["search"] or {},
        "probe": manifest["probe"] or {},
        "growth": manifest["growth"] and _manifest_from_2(manifest["growth"], path),
    }


def _chunk_from_2(chunk: Content, path: Path) -> Content:
    """A chunk of release 0.1 names neither its run nor its place nor its effort."""
    effort = chunk["effort"]
    if effort is None:
        effort = json.loads((path.parents[1] / "run.json").read_bytes())["identity"]["effort"]
    number = int(path.stem) if chunk["number"] is None else chunk["number"]
    filled = {"run": chunk["run"] or "", "search": chunk["search"] or {}}
    margin = chunk["tensors"]["margin"]
    filled["tensors"] = chunk["tensors"] | {"draws": margin.new_zeros(len(margin), 0)}
    return chunk | filled | {"number": number, "effort": effort}


# By the format that they read, the steps to the next format. Other kinds of file stay as they are.
STEPS: dict[int, dict[FileKind, Callable[[Content, Path], Content]]] = {
    1: {
        "manifest": _manifest_from_1,
        "chunk": _chunk_from_1,
        "state": _state_from_1,
        "checkpoint": _checkpoint_from_1,
        "history": _history_from_1,
    },
    2: {"manifest": _manifest_from_2, "chunk": _chunk_from_2, "state": _chunk_from_2},
}
