"""The commands `everstep checkpoint list`, `verify`, `export` and `free`."""

from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from everstep.checkpoint import format
from everstep.checkpoint.catalog import MANIFEST, CheckpointName, read_manifest, select_data_files
from everstep.checkpoint.format import CheckpointRef, CorruptCheckpointError
from everstep.checkpoint.reader import open_snapshot, use_first_valid
from everstep.checkpoint.storage import Storage
from everstep.checkpoint.suspects import select_suspect
from everstep.configs.schema import CheckpointSettings
from everstep.launch.run_state.resume_plan import (
    find_checkpoints,
    get_checkpoint_location,
    list_checkpoint_names,
    read_checkpoint_settings,
)
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.snapshot_dirs import free_snapshots
from everstep.recovery.errors import CommandFailed, InputError


def show_checkpoints(location: str, as_json: bool, console: Console) -> int:
    rows = [_describe_checkpoint(checkpoint) for checkpoint in _list_all_checkpoints(location)]
    if as_json:
        console.out(msgspec.json.format(msgspec.json.encode(rows)).decode())
        return 0
    if not rows:
        console.out(f"There is no checkpoint in {get_checkpoint_location(location)}.")
        return 0
    table = Table("Step", "Branch", "Kind", "Size", "Saved", "Directory", box=None)
    for row in rows:
        if row["error"]:
            kind = "damaged"
            saved = size = ""
        else:
            kind = "delta" if row["base"] else "full"
            if row["suspect"]:
                kind += ", suspect"
            saved = f"{datetime.fromtimestamp(row['time']):%Y-%m-%d %H:%M:%S}"
            size = decimal(row["bytes"])
        directory = row["location"].rpartition("/")[2]
        table.add_row(
            *(Text(str(cell)) for cell in (row["step"], row["branch"], kind, size, saved, directory))
        )
    console.width = max(console.width, 100)  # so that no name is truncated
    console.print(table)
    return 0


def verify_checkpoints(location: str, step: int | None, console: Console) -> int:
    checkpoints = _list_all_checkpoints(location) if step is None else find_checkpoints(location, step)
    if not checkpoints:
        raise InputError(f"there is no checkpoint in {get_checkpoint_location(location)}")
    corrupt_count = 0
    for checkpoint in checkpoints:
        try:
            format.verify_snapshot(open_snapshot(checkpoint))
            status = "whole"
        except CorruptCheckpointError as error:
            status = f"DAMAGED: {error}"
            corrupt_count += 1
        console.out(f"{checkpoint.location.rpartition('/')[2]}: {status}")
    if corrupt_count:
        raise CommandFailed(f"{corrupt_count} of {len(checkpoints)} checkpoints are damaged")
    return 0


def run_export(location: str, step: int | None, output: Path, console: Console) -> int:
    output = output.expanduser()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists already")
    candidates = find_checkpoints(location, step)
    # These import PyTorch, which must wait until the input is checked.
    from everstep.checkpoint.dcp import CheckpointReader
    from everstep.checkpoint.export import export_checkpoint

    def export(checkpoint: CheckpointRef) -> int:
        reader = CheckpointReader(checkpoint.location)
        export_checkpoint(reader, output)
        return reader.step

    try:
        exported_step, _, skipped = use_first_valid(candidates, export)
    except OSError as error:
        raise CommandFailed(f"can't write {output}: {error.strerror}") from None
    kind = "a DCP directory" if output.is_dir() else "safetensors weights"
    for line in (*skipped, f"exported step {exported_step} to {output}, as {kind}"):
        console.out(line)
    return 0


def free_memory(location: Path, console: Console) -> int:
    run_dir = RunDir.open_existing(location)
    memory_dir = read_checkpoint_settings(run_dir).get("memory_dir", CheckpointSettings().memory_dir)
    byte_counts = free_snapshots(Path(memory_dir).expanduser(), run_dir)
    for directory, byte_count in byte_counts.items():
        console.out(f"freed {decimal(byte_count)} in {directory}")
    if not byte_counts:
        console.out(f"The run in {run_dir.root} has no snapshot on this host.")
    return 0


def _list_all_checkpoints(location: str) -> list[CheckpointRef]:
    """Return the checkpoints of every branch at `location`, oldest first."""
    storage = Storage(get_checkpoint_location(location))
    contents = storage.list()
    if MANIFEST in contents:
        return [CheckpointRef(storage.url)]
    if not contents and not Path(location).expanduser().is_dir():
        raise InputError(f"there is no directory at {storage.url}")
    return [CheckpointRef(f"{storage.url}/{name}") for name in reversed(list_checkpoint_names(location))]


def _describe_checkpoint(checkpoint: CheckpointRef) -> dict[str, Any]:
    """Return the checkpoint's entry in the output of `checkpoint list --json`."""
    parent, _, directory = checkpoint.location.rpartition("/")
    name = CheckpointName.parse(directory)
    try:
        manifest = read_manifest(Storage(parent), directory)
        if manifest.base and not select_data_files(Storage(parent).list(manifest.base)):
            raise CorruptCheckpointError(f"its base {manifest.base} is missing")
    except CorruptCheckpointError as error:
        step, branch = (name.step, name.branch) if name else (None, None)
        return {"step": step, "branch": branch, "location": checkpoint.location, "error": str(error)}
    return {
        "step": manifest.header.step,
        "branch": manifest.header.branch,
        "location": checkpoint.location,
        "error": None,
        "suspect": bool(name and select_suspect(Storage(parent), [name])),
        "base": manifest.base,
        "bytes": sum(file.size for file in manifest.files),
        "state_bytes": sum(file.state_bytes for file in manifest.files),
        "ranks": manifest.header.ranks,
        "time": manifest.time,
    }
