"""`Checkpointer`, which saves and restores everstep checkpoints from a plain PyTorch script."""

import logging
import os
import random
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from everstep.checkpoint import memory
from everstep.checkpoint.catalog import RankFile, list_checkpoints
from everstep.checkpoint.collectives import ObjectCollectives
from everstep.checkpoint.foreign import reject_foreign_checkpoint
from everstep.checkpoint.format import DEFAULT_DELTAS, DEFAULT_KEEP, CheckpointError, CheckpointRef, Header
from everstep.checkpoint.optimizers import register_step_pre_hook
from everstep.checkpoint.reader import find_checkpoints_at
from everstep.checkpoint.restore import restore_newest
from everstep.checkpoint.serialization import digest_value, pack, unpack
from everstep.checkpoint.settings.configuration import Configuration, has_started_training
from everstep.checkpoint.settings.record import SETTINGS_KEY
from everstep.checkpoint.staging import RankStager, StagedRank, StagedState, Stager
from everstep.checkpoint.state import Stateful, TrainingState, as_stateful
from everstep.checkpoint.storage import Storage
from everstep.checkpoint.tensor_utils import SideThread
from everstep.checkpoint.writer import PendingCheckpoint, Writer

_log = logging.getLogger("everstep.checkpoint")
_RANK_STATE_KEY = "everstep.ranks"  # stored in checkpoints


class _RankLocalState:
    """The state of each rank's global random generators, and of the `extras` that differ between ranks.

    Every rank holds the values of all ranks, so that the checkpoint is complete if only rank 0 saves.
    """

    def __init__(
        self, collectives: ObjectCollectives, extras: Mapping[str, Stateful], device: torch.device
    ) -> None:
        self._collectives = collectives
        self._extras = extras
        self._device = device
        self._states: list[bytes] = []

    def gather_states(self, *, compare_extras: bool) -> None:
        """Gather the generators of all ranks and, if `compare_extras` is true, the extras that differ."""
        states = {name: extra.state_dict() for name, extra in self._extras.items()} if compare_extras else {}
        digests_by_rank = self._collectives.all_gather_object(
            {name: digest_value(state) for name, state in states.items()}, dict[str, str]
        )
        local_extras = {
            name: state
            for name, state in states.items()
            if len({digests.get(name) for digests in digests_by_rank}) > 1
        }
        generator_states: tuple[Any, ...] = (torch.get_rng_state(), np.random.get_state(), random.getstate())
        if self._device.type == "cuda":
            generator_states += (torch.cuda.get_rng_state(self._device),)
        self._states = self._collectives.all_gather_object(pack((generator_states, local_extras)), bytes)

    def state_dict(self) -> list[bytes]:
        return self._states

    def load_state_dict(self, states: list[bytes]) -> None:
        if self._collectives.rank >= len(states):
            return  # the checkpoint was saved by fewer ranks
        generator_states, local_extras = unpack(states[self._collectives.rank], self._device)
        torch_state, numpy_state, python_state, *cuda_states = generator_states
        if cuda_states and self._device.type == "cuda":
            torch.cuda.set_rng_state(cuda_states[0], self._device)
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for name in local_extras.keys() & self._extras.keys():
            self._extras[name].load_state_dict(local_extras[name])


class Checkpointer:
    """Saves a model, its optimizers and other state in a background thread, and restores them.

    The global random generators of torch, NumPy and `random` are saved too. The position in the dataset is
    not, so put it in `state`. The process holds one extra copy of the state in memory.

    With several ranks, every rank must construct the `Checkpointer` and make each call, and must close it
    before `destroy_process_group`. Leaving a `with` block closes it.

    Example:
        with Checkpointer("checkpoints", model, optimizer) as checkpointer:
            for step in range(checkpointer.restore() + 1, 1001):
                train_one_step(step)
                if step % 100 == 0:
                    checkpointer.save(step)

    Args:
        folder: The directory or fsspec URL that holds the checkpoints.
        model: The model. It may be compiled, wrapped in DDP or sharded with FSDP2.
        optimizer: An optimizer, or a sequence of optimizers.
        state: Other objects to save, by name. Each is a dict, a random generator, or an object with
            `state_dict` and `load_state_dict`.
        keep: The number of recent checkpoints that pruning keeps, in addition to their bases and one
            independent full checkpoint.
        keep_every_steps: If set, the first checkpoint at or after each multiple of it is never pruned.
        deltas: The maximum number of delta checkpoints after each full one. With 0, all are full.
        timeout_s: The timeout of each collective, and of each wait for a save.

    Raises:
        CheckpointError: If `keep`, `keep_every_steps` or `deltas` is out of range, or `folder` can't be
            opened.
        TypeError: If an optimizer or a value in `state` is not supported, or the model is on several GPUs.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] = (),
        *,
        state: Mapping[str, Stateful | dict[Any, Any]] | None = None,
        keep: int = DEFAULT_KEEP,
        keep_every_steps: int | None = None,
        deltas: int = DEFAULT_DELTAS,
        timeout_s: float = 1800.0,
    ) -> None:
        self._storage = Storage(folder)
        self._writer = Writer(self._storage, keep, deltas, keep_every_steps=keep_every_steps)
        self._timeout_s = timeout_s
        # The training thread and the save thread each need their own process group.
        self._collectives = ObjectCollectives(timeout_s)
        self._save_collectives = ObjectCollectives(timeout_s)
        extras = as_stateful(state or {})
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._state = TrainingState(model, optimizers, extras)
        self._rank_local_state = _RankLocalState(self._collectives, extras, self._state.device)
        self._state.extras[_RANK_STATE_KEY] = self._rank_local_state
        self._state_stager = Stager(self._state)
        self._resources = ExitStack()
        self._save_thread = SideThread(self._state.device, "save")
        self._staging_file = self._resources.enter_context(memory.create_anonymous_file())
        is_sharded = any(isinstance(weight, DTensor) for weight in self._state.parameters.values())
        self._rank_stager = RankStager(self._save_collectives, self._staging_file.fileno(), is_sharded)
        self._is_at_start = True  # nothing has been trained, saved or restored
        self._configuration: Configuration | None = None
        self._pending_copy: tuple[StagedState, Future[Any]] | None = None
        self._pending_save: Future[str] | None = None
        self._has_claimed_storage = False
        self._branch: int | None = None
        self._last_step: int | None = None
        for registered_optimizer in self._state.optimizers:
            for hook in register_step_pre_hook(registered_optimizer, self._prepare_for_update):
                self._resources.callback(hook.remove)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def restore(self, step: int | None = None) -> int:
        """Load the newest valid checkpoint in place, after waiting for the last save.

        A corrupt checkpoint is skipped with a warning. Call this before the first optimizer step: that call
        records the script's settings, applies those that differ from the checkpoint's, and initializes lazy
        modules.

        Args:
            step: The step to load instead of the newest. Later saves then start a new branch, so that they
                prune none of the existing checkpoints.

        Returns:
            The step of the loaded checkpoint, or 0 if `step` is None and `folder` has no checkpoint.

        Raises:
            CheckpointError: If the last save failed, no checkpoint is valid, `step` has no checkpoint, or the
                checkpoint does not match the model, the optimizers or `state`. The state may then be partly
                overwritten.
        """
        self.wait()

        def list_candidates() -> list[CheckpointRef]:
            if ".everstep" in self._storage.list():
                raise CheckpointError(
                    f"{self._storage.url} is a run directory. Read it with CheckpointReader."
                )
            if step is None and not list_checkpoints(self._storage).published:
                reject_foreign_checkpoint(self._storage)
                return []
            return find_checkpoints_at(self._storage.url, step)

        # Once training has started, the live values no longer show what the script configured.
        is_at_start = self._is_at_start and not has_started_training(self._state)
        self._is_at_start = False
        if all(self._collectives.all_gather_object(is_at_start, bool)):
            self._state.record_references()
            self._configuration = Configuration(self._state, self._collectives, uuid.uuid4().hex)
        configuration = self._configuration
        prepare = configuration.prepare_restore if configuration else lambda _: None
        restored = restore_newest(list_candidates, self._state, self._collectives, prepare)
        if restored is None:
            return 0
        if configuration:
            changed_settings = self._collectives.run_collectively(
                partial(configuration.apply_changes, restored.header)
            )
            if changed_settings and self._collectives.rank == 0:
                _log.info("The script's new values take effect for %s.", ", ".join(changed_settings))
        if self._collectives.rank == 0:
            for problem in restored.skipped:
                _log.warning("%s. Fell back to step %d.", problem, restored.header.step)
        continues_branch = step is None and not restored.header.is_from_job
        self._branch = restored.header.branch if continues_branch else None
        self._last_step = restored.header.step
        return restored.header.step

    def save(self, step: int) -> "Future[str]":
        """Start to save the current state in the background, after waiting for the last save.

        Training may continue at once, and the next `optimizer.step()` waits until the state has been copied.
        A save that fails is logged, and does not make the next `save` raise.

        Args:
            step: The step number to store in the checkpoint.

        Returns:
            A future of the checkpoint's location. It completes when the checkpoint is durable, or raises the
                error of the save.

        Raises:
            CheckpointError: If `step` is not a non-negative integer, or the `Checkpointer` is closed.
            TypeError: If the state has a value that only pickle could save, or an uninitialized lazy tensor.
        """
        if isinstance(step, bool) or not isinstance(step, Integral) or step < 0:
            raise CheckpointError(f"step must be a non-negative integer, but is {step!r}")
        if self._staging_file.closed:
            raise CheckpointError("this Checkpointer is closed. Create a new one to save again.")
        with suppress(CheckpointError):
            self.wait()
        if self._last_step is None:
            self._state.require_initialized()
        self._is_at_start = False
        self._rank_local_state.gather_states(compare_extras=not self._rank_stager.stages_all_ranks)
        staging_result = self._state_stager.stage(copy_on_write=True)
        staging = self._save_thread.submit(self._rank_stager.copy_state, staging_result)
        self._pending_copy = staging_result.staged_state, staging
        if not staging_result.is_copy_on_write:
            self._wait_for_copy()
        self._pending_save = self._save_thread.submit(self._write_checkpoint, int(step), staging)
        return self._pending_save

    def wait(self) -> None:
        """Block until the last save is durable.

        Raises:
            CheckpointError: If that save failed.
            TimeoutError: If it did not finish within `timeout_s`.
        """
        self._wait_for_copy()
        saving, self._pending_save = self._pending_save, None
        if saving:
            saving.result(self._timeout_s)

    def close(self) -> None:
        """Wait for the last save, and release the thread, the memory, the optimizer hooks and the lock.

        Raises:
            CheckpointError: If the last save failed. The resources are still released.
            TimeoutError: If it did not finish within `timeout_s`.
        """
        with self._resources:
            try:
                self.wait()
            finally:
                self._save_thread.close()

    def _prepare_for_update(self, *_: object) -> None:
        self._is_at_start = False
        self._wait_for_copy()

    def _wait_for_copy(self) -> None:
        """Wait until staging ends. An update before that would duplicate each copy-on-write tensor."""
        if self._pending_copy:
            staged_state, staging = self._pending_copy
            staging.exception(self._timeout_s)
            staged_state.disable_copy_on_write()
            self._pending_copy = None

    def _write_checkpoint(self, step: int, staging: "Future[StagedRank]") -> str:
        """On the save thread: begin on rank 0, write on all ranks, then publish and prune on rank 0."""
        collectives = self._save_collectives
        try:
            staged_rank = staging.result()
            pending = collectives.run_on_rank0(
                partial(self._begin_checkpoint, step, staged_rank), PendingCheckpoint, Exception
            )
            with self._writer.discard_on_error(pending if collectives.rank == 0 else None):
                file = collectives.run_collectively(
                    partial(self._write_shard, pending, staged_rank), Exception
                )
                files = list(filter(None, collectives.all_gather_object(file, RankFile | None)))
                collectives.run_collectively(
                    lambda: self._writer.publish(pending, files) if collectives.rank == 0 else None, Exception
                )
        except Exception as error:
            _log.error(
                "step %d was not saved: %s", step, error, exc_info=not isinstance(error, CheckpointError)
            )
            raise
        if collectives.rank == 0:
            try:
                self._writer.prune(pending)
            except CheckpointError as error:
                _log.warning("old checkpoints were not removed: %s", error)
        return f"{self._storage.url}/{pending.directory}"

    def _write_shard(self, pending: PendingCheckpoint, staged_rank: StagedRank) -> RankFile | None:
        if staged_rank.shard is None:
            return None
        return self._writer.write(pending, self._save_collectives.rank, staged_rank.shard)

    def _begin_checkpoint(self, step: int, staged_rank: StagedRank) -> PendingCheckpoint:
        """Claim the storage on the first save, choose the branch, and create the checkpoint's directory."""
        if not self._has_claimed_storage:
            self._resources.enter_context(self._storage.claim())
            self._has_claimed_storage = True
        if self._last_step is None:
            self._branch = self._writer.choose_branch(step)
        if self._branch is None or step < (self._last_step or 0):
            self._branch = self._writer.choose_branch(None)
        self._last_step = step
        facts = {SETTINGS_KEY: self._configuration.record.encode()} if self._configuration else {}
        return self._writer.begin(
            Header(
                step,
                staged_rank.rank_count,
                self._branch,
                facts=facts,
                shares_first_part=staged_rank.shares_first_part,
            )
        )
