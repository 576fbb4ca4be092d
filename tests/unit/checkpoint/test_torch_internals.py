"""Each private PyTorch API still behaves as everstep assumes."""

import ast
import ctypes
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import ROOT
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from everstep.checkpoint import torch_internals


@pytest.fixture
def mesh():
    """A mesh of two ranks in which this process is rank 1, and collectives do nothing."""
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_copy_on_write_clone_shares_memory_until_a_write():
    tensor = torch.zeros(4)
    clone = torch_internals.clone_copy_on_write(tensor)
    assert torch_internals.is_copy_on_write(tensor)
    tensor.add_(1)
    assert not torch_internals.is_copy_on_write(tensor)
    assert clone.tolist() == [0] * 4


def test_foreach_copy_writes_each_target_and_increments_its_version():
    targets = [torch.zeros(1), torch.zeros(2)]
    torch_internals.foreach_copy(targets, [torch.ones(1), torch.full((2,), 2.0)])
    assert [target.tolist() for target in targets] == [[1], [2, 2]]
    assert all(torch_internals.get_version_counter(target) > 0 for target in targets)


def test_constructed_storage_aliases_the_given_address():
    memory = ctypes.create_string_buffer(2)
    torch_internals.construct_storage(ctypes.addressof(memory), torch.device("cpu"), 2).fill_(7)
    assert memory.raw == b"\7\7"


def test_views_have_the_storage_id_of_their_base():
    tensor = torch.zeros(4)
    base, view, clone = (value.untyped_storage() for value in (tensor, tensor[1:], tensor.clone()))
    get_id = torch_internals.get_storage_id
    assert get_id(base) == get_id(view) != get_id(clone)


def test_wrapper_subclass_intercepts_operations():
    class Placeholder(torch.Tensor):
        __torch_function__ = torch_internals.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise LookupError

    placeholder = torch_internals.make_wrapper_subclass(Placeholder, (2, 3))
    assert placeholder.shape == (2, 3)
    with pytest.raises(LookupError):
        placeholder.sum()


def test_each_backward_has_a_higher_graph_task_id():
    tensor = torch.zeros((), requires_grad=True)
    task_ids = []
    tensor.register_hook(lambda _: task_ids.append(torch_internals.get_graph_task_id()))
    for _ in range(2):
        tensor.exp().backward()
    assert 0 <= task_ids[0] < task_ids[1]


def test_tree_functions_visit_nested_containers():
    tree = {"a": [1, ("b", 2)]}
    assert torch_internals.tree_leaves(tree) == [1, "b", 2]
    assert torch_internals.tree_map(str, tree) == {"a": ["1", ("b", "2")]}
    assert torch_internals.tree_map_only(int, lambda value: -value, tree) == {"a": [-1, ("b", -2)]}


def test_module_exposes_its_own_tensors():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("cache", None, persistent=False)
    assert torch_internals.get_own_parameters(module) == {"weight": module.weight, "bias": None}
    assert torch_internals.get_own_buffers(module) == {"cache": None}
    assert torch_internals.get_non_persistent_names(module) == {"cache"}


def test_module_exposes_its_hooks():
    module = nn.Identity()
    for kind in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        getattr(module, f"register_{kind}_hook")(lambda *_: None)
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert len(torch_internals.get_save_hooks(module)) == len(torch_internals.get_load_hooks(module)) == 2
    assert [len(vars(module)[name]) for name in torch_internals.FORWARD_HOOK_ATTRIBUTES] == [1, 1]


def test_wrappers_hold_their_module_under_the_known_attributes():
    module = nn.Linear(1, 1)
    wrappers = [checkpoint_wrapper(module), torch.compile(module, backend="eager")]
    for wrapper, name in zip(wrappers, torch_internals.WRAPPED_MODULE_ATTRIBUTES, strict=True):
        assert getattr(wrapper, name) is module


def test_normalization_layers_have_the_known_base_classes():
    assert issubclass(nn.BatchNorm2d, torch_internals.NormBase)
    assert issubclass(nn.InstanceNorm1d, torch_internals.NormBase)
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    assert isinstance(layer.parametrizations.weight[0], torch_internals.SpectralNorm)


def test_only_an_initialized_optimizer_supports_hooks():
    assert torch_internals.supports_hooks(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    assert not torch_internals.supports_hooks(object.__new__(torch.optim.SGD))


def test_dtensor_exposes_its_shard_and_offsets(mesh):
    tensor = DTensor.from_local(torch.ones(3, 2), mesh, [Shard(0)])
    assert torch_internals.get_local_tensor(tensor).data_ptr() == tensor.to_local().data_ptr()
    assert torch_internals.get_shard_offsets(tensor) == [3, 0]


def test_async_collective_tensor_wraps_its_result():
    assert torch_internals.AsyncCollectiveTensor(torch.ones(2)).wait().tolist() == [1, 1]


def test_fsdp2_exposes_reduction_settings_and_unreduced_gradients(mesh):
    module = fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh)
    (group,) = torch_internals.get_fsdp_groups(module)
    assert group.reduce_grads and group.all_reduce_grads and group.gradient_divide_factor is None
    assert group.mesh_info.shard_mesh_size == 2
    assert torch_internals.get_unsharded_gradients(group) == []
    module.set_requires_gradient_sync(False)
    module(torch.ones(2)).sum().backward()
    assert not group.reduce_grads
    assert len(torch_internals.get_unsharded_gradients(group)) == 1


def test_pipeline_stages_have_the_known_base_class():
    from torch.distributed.pipelining import PipelineStage

    assert issubclass(PipelineStage, torch_internals.get_pipeline_stage_types())


def test_backend_options_take_a_timeout():
    options = dist.ProcessGroupGloo._Options()
    torch_internals.set_backend_timeout(options, timedelta(seconds=7))
    assert "_timeout" in vars(dist.distributed_c10d.ProcessGroupGloo._Options.__base__)
    assert options._timeout == timedelta(seconds=7)


def test_no_other_module_uses_a_private_torch_name():
    # Dynamo is slow to import, so the module that configures it keeps its own import.
    exempt = {ROOT / "checkpoint/torch_internals.py", ROOT / "trainer/compilation.py"}
    packages = ("checkpoint", "launch", "recovery", "trainer")
    for path in {path for package in packages for path in (ROOT / package).rglob("*.py")} - exempt:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            private = [
                name for name in names if name.startswith("torch.") and "._" in name.replace(".__", "")
            ]
            assert not private, path
