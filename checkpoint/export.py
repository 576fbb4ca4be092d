"""Exporting a checkpoint to a form that is readable without everstep."""

import os
import tempfile
import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor

from everstep.checkpoint.dcp import CheckpointReader
from everstep.checkpoint.format import CheckpointError

_MODEL_PREFIX = "model."


def export_checkpoint(reader: CheckpointReader, output: Path) -> None:
    """Write the weights if `output` ends in `.safetensors`, and otherwise all values as a DCP directory.

    `output` appears only when it is complete.
    """
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as directory:
        temporary_path = Path(directory) / output.name
        if output.suffix == ".safetensors":
            _write_weights(reader, temporary_path)
        else:
            _write_directory(reader, temporary_path)
        temporary_path.rename(output)


def _write_weights(reader: CheckpointReader, path: Path) -> None:
    entries = reader.read_unsharded(_MODEL_PREFIX).items()
    weights = {
        key.removeprefix(_MODEL_PREFIX): value.contiguous()
        for key, value in entries
        if isinstance(value, Tensor)
    }
    if not weights:
        raise CheckpointError("the checkpoint has no tensors under the key `model`")
    path.touch()
    mode = path.stat().st_mode  # the mode that the umask gives, which safetensors ignores
    save_file(weights, path, metadata={"format": "pt", "step": str(reader.step)})
    path.chmod(mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())


class _FlatPlanner(dcp.DefaultSavePlanner):
    """Saves entries that are already flat, and records their original nesting for `dcp_to_torch_save`."""

    def __init__(self, reader: CheckpointReader) -> None:
        super().__init__()
        self._nesting = reader.nesting

    def create_local_plan(self) -> dcp.SavePlan:
        self.mappings = self._nesting
        return super().create_local_plan()


def _write_directory(reader: CheckpointReader, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # DCP warns that it assumes a single process
        try:
            dcp.save(reader.read_unsharded(), checkpoint_id=path, planner=_FlatPlanner(reader), no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None
