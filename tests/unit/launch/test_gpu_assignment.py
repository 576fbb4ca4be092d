"""Which GPUs the ranks of each replica on a host can see."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from everstep.launch.agent.gpus import HostGpus


@given(st.integers(1, 8), st.integers(1, 4), st.integers(1, 4))
def test_ranks_share_a_gpu_only_if_there_are_too_few(gpu_count, ranks, capacity):
    gpus = HostGpus(tuple(f"GPU-{index}" for index in range(gpu_count)), ranks, ranks * capacity)
    visible = [gpus.get_environment(group)["CUDA_VISIBLE_DEVICES"].split(",") for group in range(capacity)]
    assert all(sorted(names) == sorted(gpus.names) for names in visible)
    bound = [names[rank % gpu_count] for names in visible for rank in range(ranks)]
    assert len(set(bound)) == min(len(bound), gpu_count)
    assert gpus.are_shared == (gpu_count < ranks * capacity)


def test_only_the_visible_gpus_are_assigned(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,3,-1,2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # CUDA stops at an entry that is no GPU
    assert HostGpus.discover(1, 2).get_environment(1) == {"CUDA_VISIBLE_DEVICES": "3,6"}
