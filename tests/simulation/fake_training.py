"""A fake model with one small parameter. Its weights depend on every bit of every step's mean gradient."""

import zlib
from concurrent.futures import Future
from functools import reduce
from itertools import islice

import numpy as np
import torch

from everstep.checkpoint.serialization import flatten
from everstep.checkpoint.tensor_utils import CPU
from everstep.recovery.replica.gradients import FlatGradient
from everstep.recovery.replica.plan import split_evenly
from everstep.recovery.replica.weights import WeightAccess

ELEMENT_COUNT = 144  # enough for two buckets, each with one aligned piece for every replica of a 3 x 3 grid
_GRADIENTS = np.random.default_rng(0).standard_normal((1009, ELEMENT_COUNT), dtype=np.float32)
_SMALL_STATE = flatten({})


def create_initial_weights(rank):
    return np.arange(ELEMENT_COUNT, dtype=np.int32) + rank


def compute_gradient(weights, step, index):
    return _GRADIENTS[hash((zlib.crc32(weights), step, index)) % len(_GRADIENTS)]


def update_weights(weights, mean):
    """Update the weights in place, in integer arithmetic, so that no wrong bit is rounded away."""
    weights *= 31
    weights += mean.view(np.int32)


def compute_reference_weights(step_count, micro_batch_count, group_sizes, rank):
    """Return the weights of `rank` in a fault-free run, indexed by the number of applied steps."""
    history = [create_initial_weights(rank)]
    for step in range(1, step_count + 1):
        weights = history[-1].copy()
        lanes = split_evenly(range(micro_batch_count), sum(group_sizes))
        lane_sums = iter(
            [reduce(np.add, [compute_gradient(weights, step, index) for index in lane]) for lane in lanes]
        )
        total = reduce(np.add, [reduce(np.add, islice(lane_sums, size)) for size in group_sizes])
        update_weights(weights, torch.from_numpy(total).div(micro_batch_count).numpy())
        history.append(weights)
    return history


def _ignore_call(*_):
    pass


class TrainingState:
    device = CPU
    reshard = _ignore_call

    def __init__(self, rank):
        self.weights = create_initial_weights(rank)
        self.is_in_step = False
        self._tensors = {"weights": torch.from_numpy(self.weights)}

    def compute_digest(self):
        return str(zlib.crc32(self.weights))

    def compute_digests(self):
        return {}

    compute_weights_digest = compute_digest
    compute_registered_digests = compute_digests

    def capture(self):
        """Return references and not copies, as the real method does."""
        assert not self.is_in_step, "a state is sent from inside a step"
        return self._tensors, _SMALL_STATE

    def restore(self, tree_specs, fill_tensors):
        state = flatten(self._tensors)
        assert tree_specs == [state.tree_spec, _SMALL_STATE.tree_spec], f"received tree_specs={tree_specs}"
        self.weights.fill(-1)
        fill_tensors(state.tensors)


class Gradients:
    trainable = (torch.empty(ELEMENT_COUNT),)
    prepare = install_mean = _ignore_call

    def __init__(self):
        self.lane = FlatGradient(self.trainable)
        self.mean = FlatGradient(self.trainable)
        self.sink = None

    def begin_micro_batch(self, sink):
        self.sink = sink

    def accumulate_gradient(self, gradient):
        """Do what the hooks of a backward pass do."""
        sink = self.sink
        for inspect_gradient in sink.inspectors:
            inspect_gradient(0, torch.from_numpy(gradient))
        if sink.sum:
            values = sink.sum.values.numpy()
            values[:] = gradient if sink.is_first_summand else values + gradient

    def end_micro_batch(self):
        if self.sink.progress:
            self.sink.progress.mark_complete(0)

    def replace_mean(self):
        self.mean = FlatGradient(self.trainable)

    def encode_used_mask(self, _indices):
        return b"\1"

    def hash_fsdp_reduced_parameters(self, _indices):
        return 0


class WeightGuard:
    """Describes a loop that only reads the weights during a step."""

    access = WeightAccess.READ_ONLY
    is_using_buffers = False
    begin_step = end_micro_batch = release_buffers = update_access = _ignore_call


class BufferUpdate:
    """Describes a model with no module buffers."""

    __init__ = end_micro_batch = apply = _ignore_call

    def classify(self, _ranks, _recompute_micro_batch):
        return ()

    def prepare_all_reduce(self, _communicator, _plan):
        return dict


class SnapshotStager:
    """The simulated controller has no checkpoint scheduler, so it grants no snapshot slot."""

    last_lease_number = 0
    __init__ = wait = _ignore_call


class SideThread:
    """Runs each task on the calling thread."""

    __init__ = _ignore_call

    def submit(self, task):
        future = Future()
        future.set_result(task())
        return future
