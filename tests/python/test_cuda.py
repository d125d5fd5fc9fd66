"""What needs a GPU: streams, graphs, offloading and memory."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

import stayline
from ranks import in_a_process
from support import assert_near, loss_of, make_data, make_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DATA = make_data(8)
CYCLES = 200_000_000  # About a tenth of a second.


def expected():
    model = make_model().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model, DATA[:]).backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def trained(manager, model, run=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = stayline.DataLoader(DATA, global_batch=8, micro_batch=2)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    for step in manager.steps(4):
        with step:
            for _, inputs, targets in loader:
                nn.functional.mse_loss((run or model)(inputs.cuda()), targets.cuda()).backward()
        if step.committed:
            optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.fixture
def manager(job):
    return job.manager(stayline.ProcessGroupNCCL())


class Forked(nn.Module):
    """Its last layer is on a side stream, which is slow to deliver that layer's gradients."""

    def __init__(self):
        super().__init__()
        self.layers, self.side = make_model().cuda(), torch.cuda.Stream()
        self.layers[2].bias.register_hook(lambda _: torch.cuda._sleep(CYCLES))

    def forward(self, inputs):
        hidden = self.layers[:2](inputs)
        self.side.wait_stream(torch.cuda.current_stream())
        hidden.record_stream(self.side)
        with torch.cuda.stream(self.side):
            output = self.layers[2](hidden)
        torch.cuda.current_stream().wait_stream(self.side)
        return output


def test_side_streams(manager):
    model = stayline.DistributedDataParallel(manager, Forked(), bucket_cap_mb=1e-4)
    assert_near(trained(manager, model), expected())


def test_a_graphed_callable(manager):
    example = torch.zeros(2, 5, dtype=torch.float64, device="cuda")
    graphed = torch.cuda.make_graphed_callables(make_model().cuda(), (example,))
    assert_near(trained(manager, stayline.DistributedDataParallel(manager, graphed)), expected())


def test_reduce_overhead(manager):
    model = stayline.DistributedDataParallel(manager, make_model().cuda())
    assert_near(trained(manager, model, torch.compile(model, mode="reduce-overhead")), expected())


def test_a_replayed_backward_pass_is_refused(manager):
    plain, graph, side = make_model().cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs = DATA[:][1].cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        plain(inputs).sum().backward()
    plain.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        plain(inputs).sum().backward()
    manager.register(model=stayline.DistributedDataParallel(manager, plain))
    with pytest.raises(stayline.UnsupportedError, match="CUDA graph"), next(manager.steps()):
        graph.replay()


def offloaded(rank, options):
    torch.set_default_device(None)
    with stayline.Manager(**options) as manager:
        model = make_model().cpu()
        model.register_forward_hook(
            lambda _, __, out: out.register_hook(lambda _: torch.cuda._sleep(CYCLES)) and None
        )
        stayline.hybrid_shard(manager, model, offload_policy=CPUOffloadPolicy())
        return [part.to_local().tolist() for part in trained(manager, model)]


def memory_after_waits(rank, options):
    with stayline.Manager(**options) as manager:
        for step in manager.steps(1):
            with step:
                dist.all_reduce(torch.zeros(1, device="cuda"))
                before = torch.cuda.memory_allocated()
                torch.cuda._sleep(10 * CYCLES)
                for _ in range(8):
                    dist.all_reduce(torch.empty(1 << 20, device="cuda"))
                return torch.cuda.memory_allocated() - before


def test_offloading(job):
    found = [
        torch.tensor(part, dtype=torch.float64) for part in in_a_process(offloaded, job.options)
    ]
    assert_near(found, expected())


def test_tensors_are_let_go_at_wait(job):
    assert in_a_process(memory_after_waits, job.options) <= 4 << 20
