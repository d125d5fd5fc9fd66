"""Groups that are rebuilt by hand, with no lighthouse."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import stayline
from ranks import on_ranks
from support import DEVICE, PATIENCE

IDS = itertools.count()


def on_each(groups, function):
    with ThreadPoolExecutor(len(groups)) as threads:
        return list(threads.map(function, groups))


def connect(groups):
    handles = [group.get_reconfigure_handle() for group in groups]
    options = SimpleNamespace(uuid=next(IDS), handles=handles, timeout=None)
    on_each(groups, lambda group: group.reconfigure(options).wait())


def sum_of_ranks(group):
    dist.all_reduce(tensor := torch.tensor([group.rank()], device=DEVICE), group=group)
    return tensor.item()


@pytest.mark.parametrize("kind", [stayline.ProcessGroupGloo, stayline.ProcessGroupBabyGloo])
def test_a_group_goes_on_without_a_lost_rank(kind):
    groups = [kind(PATIENCE) for _ in range(3)]
    connect(groups)
    assert on_each(groups, sum_of_ranks) == [3] * 3
    groups.pop(0).shutdown()
    for group in groups:
        with pytest.raises(stayline.PeerLostError):
            sum_of_ranks(group)
        assert isinstance(group.errored(), stayline.PeerLostError)
    connect(groups)
    assert on_each(groups, sum_of_ranks) == [1] * 2
    assert "all_reduce" in groups[0].flight_record()


def test_a_future_carries_the_error():
    groups = [stayline.ProcessGroupGloo(PATIENCE) for _ in range(2)]
    connect(groups)
    future = groups[0].allreduce([torch.ones(1)]).get_future()
    groups[0].abort()
    with pytest.raises(RuntimeError, match="the program asked for it"):
        future.wait()


def test_configure_meets_in_a_store():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    groups = [stayline.ProcessGroupGloo(PATIENCE) for _ in range(2)]
    address = f"127.0.0.1:{store.port}/round/1"
    on_each(groups, lambda group: group.configure(address, "any", groups.index(group), 2))
    assert on_each(groups, sum_of_ranks) == [1, 1]
    groups[0].set_timeout(0.2)
    with pytest.raises(stayline.DeadlineError, match=r"ranks \[1, 2\] did not join"):
        groups[0].configure(f"127.0.0.1:{store.port}/round/2", "any", 0, 3)


def test_errors_can_be_swallowed():
    group = stayline.ErrorSwallowingProcessGroupWrapper(stayline.ProcessGroupDummy(0, 1))
    assert group.error() is None
    group.report_error(OSError("no disk"))
    assert group.allreduce([torch.ones(1)]).wait()
    assert "no disk" in str(group.error())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_nccl_without_a_gpu_says_so():
    with pytest.raises(stayline.UnsupportedError, match=r"CUDA|NCCL|driver"):
        stayline.ProcessGroupNCCL().size()


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="it came with PyTorch 2.14")
@on_ranks
def test_pytorch_s_reconfigure_api(rank):
    group = stayline.ProcessGroupWrapper(PATIENCE)
    assert dist._supports_reconfigure(group)
    dist.all_gather_object(handles := [None] * 3, dist._get_reconfigure_handle(group))
    dist._reconfigure(1, handles[::-1], group=group).wait()
    assert (group.rank(), sum_of_ranks(group)) == (2 - rank, 3)
    if rank > 0:
        dist._reconfigure(2, set(handles[1:]), group=group).wait()
        assert sum_of_ranks(group) == 1
    with pytest.raises(stayline.BadArgumentError, match="already used"):
        dist._reconfigure(1, handles, group=group)


@pytest.mark.skipif(not hasattr(dist, "get_backend_impl"), reason="it came with PyTorch 2.14")
@on_ranks
def test_the_backend_of_a_group_can_be_reconfigured(rank):
    backend = dist.get_backend_impl(dist.new_group(), DEVICE)
    assert backend.supports_reconfigure
    dist.all_gather_object(handles := [None] * 3, backend.get_reconfigure_handle())
    options = dist.distributed_c10d.ReconfigureOptions()
    options.uuid, options.handles = 1, handles[::-1]
    backend.reconfigure(options).wait()
    assert (backend.rank(), sum_of_ranks(backend)) == (2 - rank, 3)
