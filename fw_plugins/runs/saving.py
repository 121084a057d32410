"""A result held in memory, as a run folder of one chunk."""

from collections.abc import Mapping
from pathlib import Path

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.runs.chunks import CHUNKS, chunk_path, write_result
from fw_plugins.runs.fingerprints import Digest
from fw_plugins.runs.revisit import require_examples
from fw_plugins.runs.store import MANIFEST, PARTIAL, read_manifest, write_json


def store(result: Evaluation, folder: Path, about: Mapping[str, str]) -> None:
    """It takes no part in a process group, so one rank may save alone."""
    require_examples(result)
    record = result.source.record
    own = Digest.of([result.labels, result.withstood, result.adversarial, result.margin])
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir()} - {MANIFEST + PARTIAL}
    if names and (MANIFEST not in names or read_manifest(folder).get("id") != own):
        raise InputError(f"{folder} already holds other files. Choose a new or empty folder.")
    identity = {**record["identity"], "chunk_size": len(result)}
    about = {**record.get("about", {}), **about}
    write_json(folder / MANIFEST, {**record, "identity": identity, "id": own, "about": about})
    (folder / CHUNKS).mkdir(exist_ok=True)
    write_result(chunk_path(folder, 0), own, result)
