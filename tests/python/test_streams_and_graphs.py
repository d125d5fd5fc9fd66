"""What the package does about CUDA's streams and graphs, as far as that shows without a GPU.
test_cuda.py has the real thing."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import late_streams
import stayline
from ranks import in_a_process
from stayline._state._places import Places
from stayline._tensors import _cuda
from stayline._tensors._operands import Operands
from stayline._tensors._tree import Spec
from stayline.work import Work
from support import DEVICE, assert_near, loss_of, make_data, make_model

DATA = make_data(6)


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


def plain_gradients():
    loss_of(model := make_model(), DATA[:]).backward()
    return gradients_of(model)


@pytest.mark.parametrize("bucket_cap_mb", [25, 1e-4], ids=["one bucket", "several"])
def test_a_bucket_waits_for_the_streams_of_all_its_gradients(job, monkeypatch, bucket_cap_mb):
    late_streams.install(monkeypatch.setattr)

    def script(replica):
        model = replica.model(bucket_cap_mb=bucket_cap_mb)
        replica.manager.register(model=model)

        def await_what_was_sent(_):
            replica.manager.group.barrier().wait()

        for step in replica.steps(1):
            with step:
                late_streams.run_hooks_on_a_side_stream(model.module[2].bias)
                model.module[0].weight.register_post_accumulate_grad_hook(await_what_was_sent)
                loss_of(model, DATA[replica.index :: 2]).backward()
        return gradients_of(model)

    for found in job.run(script, 2):
        assert_near(found, plain_gradients())


def offloaded(rank, options):
    late_streams.install()

    def still_on_its_way(parameter):
        local = parameter.grad.to_local()
        arriving = local.clone()
        local.fill_(math.nan)
        late_streams.current().pending.append(lambda: local.copy_(arriving))

    with stayline.Manager(stayline.ProcessGroupGloo(), **options) as manager:
        model = stayline.hybrid_shard(manager, make_model(), device=DEVICE.type)
        manager.register(model=model)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(still_on_its_way)
        for step in manager.steps(1):
            with step:
                loss_of(model, DATA[:]).backward()
        return [gradient.to_local().tolist() for gradient in gradients_of(model)]


def test_an_offloaded_gradient_is_read_once_it_has_arrived(job):
    found = in_a_process(offloaded, job.options)
    assert_near([torch.tensor(part, dtype=torch.float64) for part in found], plain_gradients())


class Graphed(nn.Module):
    """As from make_graphed_callables, each backward pass gives its gradients in the same memory."""

    def __init__(self):
        super().__init__()
        self.model = make_model()
        static = [torch.empty_like(parameter) for parameter in self.model.parameters()]

        class Replay(torch.autograd.Function):
            @staticmethod
            def forward(context, inputs, *_):
                with torch.enable_grad():
                    context.output = self.model(inputs)
                return context.output.detach()

            @staticmethod
            def backward(context, gradient):
                fresh = torch.autograd.grad(context.output, [*self.parameters()], gradient)
                return None, *(
                    old.copy_(new).detach() for old, new in zip(static, fresh, strict=True)
                )

        self.forward = lambda inputs: Replay.apply(inputs, *self.parameters())


def test_a_graphed_models_batches_accumulate(manager, monkeypatch):
    late_streams.install(monkeypatch.setattr)
    model = stayline.DistributedDataParallel(manager, Graphed())
    loader = stayline.DataLoader(DATA, global_batch=6, micro_batch=2)
    manager.register(model=model, loader=loader)
    for step in manager.steps(1):
        with step:
            for batch in loader:
                for part in 0.25, 0.75:
                    (loss_of(model, batch) * part).backward()
    assert_near(gradients_of(model), plain_gradients())


@pytest.mark.parametrize("what", ["a backward pass", "an optimizer's step"])
def test_a_capture_that_would_go_around_the_step_is_refused(manager, monkeypatch, what):
    model = stayline.DistributedDataParallel(manager, make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    manager.register(model=model, optimizer=optimizer)
    with next(manager.steps()):
        loss_of(model, DATA[:]).backward()
    monkeypatch.setattr(_cuda, "is_capturing", lambda: True)
    torch.autograd.grad(loss_of(model, DATA[:]), [*model.parameters()])
    capture = optimizer.step if "optimizer" in what else loss_of(model, DATA[:]).backward
    with pytest.raises(stayline.UnsupportedError, match=f"{what} is being captured"):
        capture()


@pytest.mark.parametrize("replays", [True, False])
def test_replaying_a_backward_pass_from_before_the_first_step_is_refused(
    manager, monkeypatch, replays
):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    _graph = torch.cuda.CUDAGraph()
    loss_of(plain := make_model(), DATA[:]).backward()
    model = stayline.DistributedDataParallel(manager, plain)
    manager.register(model=model)

    def train():
        for step in manager.steps(2):
            with step:
                if step.number == 0 and not replays:
                    loss_of(model, DATA[:]).backward()
        return step.committed

    if replays:
        with pytest.raises(stayline.UnsupportedError, match="make_graphed_callables"):
            train()
    else:
        assert train()


def test_wait_returns_at_the_launch_only_where_a_vote_follows(manager, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=7))

    def waits():
        calls, operands = [], Operands()
        operands.gpu = torch.device("cuda", 0)
        core = SimpleNamespace(done=lambda: False, wait=lambda **how: calls.append(how))
        Work(core, operands, in_step=False).wait()
        return calls

    assert waits() == [{}]
    for step in manager.steps(1):
        assert waits() == [{}]
        with step:
            assert waits() == [{"stream": 7}]
    assert waits() == [{}]


def test_a_joiners_optimizer_state_is_made_on_its_parameters_gpu():
    with FakeTensorMode():
        model = nn.ParameterList(torch.empty(3, device=f"cuda:{index}") for index in (2, 3))
    optimizer = torch.optim.Adam(reversed(model))

    def device(name, registered=(), on_gpu=True):
        spec = Spec(name, "float32", [3], [0], on_gpu, copied=False)
        return str(Places([model], registered).device_for(spec))

    assert device("optimizer['state'][1]['exp_avg']", [optimizer]) == "cuda:2"
    assert device("own['optimizer']['state'][1]['exp_avg']") == "cuda:3"
    assert device("own['average']") == "cuda:2"
    assert device("optimizer['state'][1]['step']", [optimizer], on_gpu=False) == "cpu"
