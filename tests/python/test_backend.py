"""torch.distributed's functions on the stayline backend, with three ranks."""

import functools
import operator
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import stayline
from ranks import on_ranks
from support import DEVICE, PATIENCE, eventually

SIZE = 3


def part(rank, dtype=torch.float32):
    return (torch.arange(1, 7).reshape(2, 3) + rank).to(dtype)


def parts(dtype=torch.float32):
    return [part(rank, dtype) for rank in range(SIZE)]


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_ranks
def test_every_operator_on_every_type(rank):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for op, combine, dtypes in [
        (ReduceOp.SUM, operator.add, [*floats, *integers, torch.complex64]),
        (ReduceOp.PRODUCT, operator.mul, floats + integers),
        (ReduceOp.MIN, torch.minimum, [*floats, *integers, torch.bool]),
        (ReduceOp.MAX, torch.maximum, [*floats, *integers, torch.bool]),
        (ReduceOp.BAND, operator.and_, integers),
        (ReduceOp.BOR, operator.or_, integers),
        (ReduceOp.BXOR, operator.xor, integers),
    ]:
        for dtype in dtypes:
            dist.all_reduce(tensor := part(rank, dtype), op)
            same(tensor, functools.reduce(combine, parts(dtype)))
    for dtype in floats:
        dist.all_reduce(tensor := part(rank, dtype), ReduceOp.AVG)
        same(tensor, part(1, dtype))
    dist.all_reduce(tensor := part(rank), dist._make_nccl_premul_sum(0.5))
    same(tensor, sum(parts()) / 2)


@on_ranks
def test_rooted_collectives(rank):
    dist.broadcast(tensor := part(rank), src=2)
    same(tensor, part(2))
    dist.reduce(tensor := part(rank), dst=1, op=ReduceOp.MAX)
    same(tensor, part(2) if rank == 1 else part(rank))
    gathered = [torch.empty(2, 3) for _ in range(SIZE)] if rank == 2 else None
    dist.gather(part(rank), gathered, dst=2)
    same(gathered, parts() if rank == 2 else None)
    dist.scatter(tensor := torch.empty(2, 3), parts() if rank == 1 else None, src=1)
    same(tensor, part(rank))


@on_ranks
def test_gathers_and_scatters(rank):
    dist.all_gather(gathered := [torch.empty(2, 3) for _ in range(SIZE)], part(rank))
    same(gathered, parts())
    dist.all_gather(uneven := [torch.empty(r) for r in range(SIZE)], torch.ones(rank))
    same(uneven, [torch.ones(r) for r in range(SIZE)])
    dist.all_gather_into_tensor(whole := torch.empty(6, 3), part(rank))
    same(whole, torch.cat(parts()))
    dist.reduce_scatter(tensor := torch.empty(2, 3), parts())
    same(tensor, part(rank) * SIZE)
    dist.reduce_scatter_tensor(tensor, torch.cat(parts()) + rank, ReduceOp.AVG)
    same(tensor, part(rank) + 1)


@on_ranks
def test_all_to_all(rank):
    outputs = [torch.empty(2, 3) for _ in range(SIZE)]
    dist.all_to_all(outputs, [part(peer) + 10 * rank for peer in range(SIZE)])
    same(outputs, [part(rank) + 10 * peer for peer in range(SIZE)])
    dist.all_to_all_single(output := torch.empty(SIZE), torch.arange(3.0) + 10 * rank)
    same(output, torch.arange(3.0) * 10 + rank)
    output = torch.empty(rank * SIZE, 2)
    dist.all_to_all_single(output, torch.full((3, 2), 1.0 * rank), [rank] * SIZE, [0, 1, 2])
    same(output[:, 1], torch.arange(3.0).repeat_interleave(rank))


@on_ranks
def test_objects(rank):
    dist.all_gather_object(found := [None] * SIZE, {"rank": "x" * rank})
    assert found == [{"rank": "x" * r} for r in range(SIZE)]
    dist.broadcast_object_list(found := [rank, (rank,)], src=1)
    assert found == [1, (1,)]
    dist.gather_object(rank, found := [None] * SIZE if rank == 0 else None, dst=0)
    assert found == ([0, 1, 2] if rank == 0 else None)
    dist.scatter_object_list(found := [None], ["a", "bb", "ccc"], src=2)
    assert found == [["a", "bb", "ccc"][rank]]
    if rank == 0:
        dist.send_object_list(["hello"], dst=2)
    elif rank == 2:
        dist.recv_object_list(found := [None], src=0)
        assert found == ["hello"]


@on_ranks
def test_async_operations_and_futures(rank):
    tensors = [part(rank) * i for i in range(8)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    doubled = works[3].get_future().then(lambda done: done.value()[0] * 2)
    for i, work in reversed(list(enumerate(works))):
        assert work.wait()
        same(tensors[i], sum(parts()) * i)
    same(doubled.wait(), sum(parts()) * 6)
    assert works[3].is_completed()
    dist.barrier(async_op=True).wait()
    dist.monitored_barrier(dist.new_group(backend="gloo"))


@on_ranks
def test_tensors_that_are_not_plain(rank):
    whole = torch.zeros(3, 4)
    whole[:, ::2] = part(rank).T
    dist.all_reduce(whole[:, ::2])
    same(whole[:, ::2], sum(parts()).T)
    same(whole[:, 1::2], torch.zeros(3, 2))

    columns = torch.empty(6, SIZE)
    dist.all_gather(list(columns.T), part(rank).flatten(), async_op=True).wait()
    same(columns.T, torch.stack(parts()).flatten(1))

    dist.all_reduce(sparse := torch.eye(SIZE)[rank].to_sparse())
    same(sparse.to_dense(), torch.ones(SIZE))
    dist.all_reduce(parameter := torch.nn.Parameter(part(rank)))
    same(parameter.detach(), sum(parts()))
    with torch.inference_mode():
        dist.all_reduce(scalar := torch.tensor(rank))
    assert scalar.item() == 3
    dist.all_reduce(torch.empty(0))
    dist.broadcast(tiny := part(rank).to(torch.float8_e4m3fn), src=1)
    same(tiny.float(), part(1))


@on_ranks
def test_cpu_tensors_beside_the_device_s(rank):
    work = dist.all_reduce(far := part(rank), async_op=True)
    dist.all_reduce(near := torch.ones(2, device="cpu"))
    work.wait()
    assert (near.tolist(), far.device.type) == ([3, 3], DEVICE.type)
    same(far, sum(parts()))


@on_ranks
def test_point_to_point(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    received = torch.empty(2, 3)
    requests = [dist.P2POp(dist.isend, part(rank), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(requests):
        work.wait()
    same(received, part(before))
    if rank == 0:
        for work in [dist.isend(part(tag), 1, tag=tag) for tag in (5, 6)]:
            work.wait()
    elif rank == 1:
        for tag in (5, 6):
            assert dist.recv(received, 0, tag=tag) == 0
            same(received, part(tag))


@on_ranks
def test_a_receive_from_any_sender(rank):
    with torch.device("cpu"):
        if rank > 0:
            return dist.send(part(rank), 0, tag=7)
        first, second = torch.empty(2, 3), torch.empty(2, 3)
        work = dist.irecv(first, tag=7)
        senders = [dist.recv(second, tag=7), work._source_rank()]
        assert sorted(senders) == [1, 2]
        same([second, first], [part(sender) for sender in senders])


@on_ranks
def test_a_monitored_barrier_names_who_is_missing(rank):
    group = dist.new_group()
    group.set_timeout(1e-6)  # The barrier's own counts.
    group.monitored_barrier(timedelta(seconds=PATIENCE))
    if rank == 0:
        with pytest.raises(TimeoutError, match="Ranks 1, 2 failed to pass"):
            group.monitored_barrier(timedelta(milliseconds=50), wait_all_ranks=True)
    dist.barrier()


def test_a_store_may_have_the_entries_of_an_earlier_group(ranks):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for late in (None, 0, 2):
        assert ranks.run(meet_again, store.port, late) == [SIZE] * SIZE


def meet_again(rank, port, late):
    """The late one comes once the others have put their entries beside its old one."""
    store = dist.PrefixStore("again", dist.TCPStore("127.0.0.1", port))
    others = [f"stayline/{peer}" for peer in range(SIZE) if peer != rank]
    before = store.multi_get(others) if rank == late else []
    dist.barrier()
    if rank == late:
        eventually(lambda: all(map(operator.ne, store.multi_get(others), before)))
    group = stayline.ProcessGroupWrapper(PATIENCE)
    group.configure(f"127.0.0.1:{port}/again", "", rank, SIZE)
    total = stayline.all_reduce_item(1, group=group)
    dist.barrier()
    group.shutdown()
    return total


@on_ranks
def test_subgroups(rank):
    for _ in range(2):
        pair = dist.new_group([0, 2])
        if rank != 1:
            assert (dist.get_rank(pair), dist.get_world_size(pair)) == (rank // 2, 2)
            assert dist.get_backend(pair) == "stayline"
            dist.broadcast(tensor := part(rank), src=2, group=pair)
            same(tensor, part(2))
            dist.destroy_process_group(pair)


@on_ranks
def test_functional_and_coalesced_collectives(rank):
    world = dist.group.WORLD
    same(functional.all_reduce(part(rank), "avg", world) + 0, part(1))
    same(functional.all_gather_tensor(part(rank), 0, world) + 0, torch.cat(parts()))
    same(functional.reduce_scatter_tensor(torch.cat(parts()), "sum", 0, world) + 0, part(rank) * 3)
    tensors = [part(rank), part(rank) * 2]
    with dist._coalescing_manager(device=DEVICE):
        for tensor in tensors:
            dist.all_reduce(tensor)
    same(tensors, [sum(parts()), sum(parts()) * 2])


@on_ranks
def test_a_mismatch_is_an_error_on_all(rank):
    group = dist.new_group()
    with pytest.raises(stayline.RanksDisagreeError, match="all_reduce"):
        dist.all_reduce(torch.ones(4 + (rank == 1)), group=group)
    dist.barrier()


@on_ranks
def test_a_wait_can_time_out_and_go_on(rank):
    group = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(tensor := part(rank), group=group, async_op=True)
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=10))
    dist.barrier()
    if rank != 0:
        work = dist.all_reduce(tensor := part(rank), group=group, async_op=True)
    work.wait()
    same(tensor, sum(parts()))


@on_ranks
def test_a_refusal_names_its_cause_and_harms_nothing(rank):
    with pytest.raises(stayline.UnsupportedError, match="float32"):
        dist.all_reduce(part(rank), ReduceOp.BAND)
    with pytest.raises(stayline.UnsupportedError, match="meta"):
        dist.all_reduce(torch.ones(1, device="meta"))
    assert stayline.all_reduce_item(1) == SIZE


@on_ranks
def test_single_numbers(rank):
    for group in (None, dist.new_group(backend="gloo")):
        ops = ("sum", "mean", "min", "max", " Product")
        assert [stayline.all_reduce_item(rank + 2, op, group) for op in ops] == [9, 3, 2, 4, 24]
    assert stayline.all_reduce_item(torch.tensor(0.5) if rank else 0) == 1
    assert (stayline.get_rank(), stayline.get_world_size()) == (rank, SIZE)
    stayline.barrier()


def test_single_numbers_with_nothing_initialised():
    assert not dist.is_initialized()
    for op in ("sum", "mean", "min", "max", "product"):
        assert stayline.all_reduce_item(2.5, op) == 2.5
    assert (stayline.get_rank(), stayline.get_world_size(), stayline.barrier()) == (0, 1, None)
    with pytest.raises(ValueError, match="expected one of sum, mean"):
        stayline.all_reduce_item(1, "median")
