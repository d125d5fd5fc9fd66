"""What healing and checkpoints carry."""

import random
import shutil
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

import stayline
from support import DEVICE, ROOT, assert_identical, loss_of, make_data, make_model, weights


def everything():
    tied = torch.arange(4.0, device=DEVICE)
    grid = torch.arange(24, device=DEVICE).reshape(2, 3, 4)
    return {
        "plain": [None, True, 2**80, -0.0, float("inf"), "é\ud800", b"\xff", 1j],
        "keys": {0: "int", "0": "str", (1, 2): "tuple", None: "none", 1.5: "float"},
        "long" * 500: torch.ones(1),
        "containers": (
            Counter({3: 2}),
            {1},
            frozenset("a"),
            deque([1], 5),
            defaultdict(list, a=[1]),
        ),
        "ordered": OrderedDict(b=1, a=2),
        "module": torch.nn.BatchNorm1d(2).state_dict(),
        "torch": [torch.Size([1, 2]), torch.bfloat16, torch.device("cuda:1")],
        "random": random.Random(1).getstate(),
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.zeros((0, 2)), np.array("ab")],
        "types": [
            tied.to(t) for t in (torch.bool, torch.bfloat16, torch.float8_e5m2, torch.cfloat)
        ],
        "shapes": [
            torch.tensor(7),
            torch.empty(0, 3),
            grid.permute(2, 0, 1),
            grid[:, ::2],
            tied[:1],
        ],
        "expanded": tied.expand(2, 4),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "tied": [tied, tied],
    }


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.layout) == (expected.dtype, expected.layout)
        assert found.to_dense().tolist() == expected.to_dense().tolist()
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
        assert getattr(found, "_metadata", None) == getattr(expected, "_metadata", None)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(found) == repr(expected)


def healed(job, register):
    """What register(manager, is_source) returns on a replica that then heals from the source."""

    def script(replica):
        if is_source := replica.index == 0:
            replica.manager.load_state_dict({"step": 5, "batches_committed": 9})
        result = register(replica.manager, is_source)
        assert next(replica.manager.steps()).healed != is_source
        assert replica.manager.state_dict() == {"step": 5, "batches_committed": 9}
        return result

    return job.run(script, count=2)[1]


def test_any_nesting_comes_back_as_it_was(job):
    def register(manager, is_source):
        manager.register(state=(state := everything() if is_source else {"old": 1}))
        return state

    state = healed(job, register)
    assert_same(state, everything())
    assert state["tied"][0] is state["tied"][1]
    assert state["shapes"][2].stride() == everything()["shapes"][2].stride()


def test_tensors_heal_in_place(job):
    def register(manager, is_source):
        whole = torch.full((4, 4), float(is_source), device=DEVICE)
        generator = torch.Generator().manual_seed(int(is_source))
        nested = [{"model": make_model(seed=int(is_source))}]
        manager.register(
            rows=whole[:2], rest={"column": whole[2:, 0]}, rng=generator, nested=nested
        )
        return whole, generator, nested[0]["model"]

    whole, generator, model = healed(job, register)
    assert whole.sum() == 10
    assert generator.initial_seed() == 1
    assert torch.equal(weights(model), weights(make_model(seed=1)))


@pytest.mark.filterwarnings("ignore:.*casts non-step state")
def test_an_optimizer_s_state_keeps_its_own_dtype(job):
    def register(manager, is_source):
        parameter = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
        optimizer = torch.optim.SGD([parameter])
        if is_source:
            optimizer.state[parameter]["master"] = torch.tensor([1.0001, 2.0001])
        manager.register(parameter=parameter, optimizer=optimizer)
        return lambda: optimizer.state[parameter]["master"]

    assert_same(healed(job, register)(), torch.tensor([1.0001, 2.0001]))


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (print, r"state\['a'\]\[1\] is a builtin_function"),
        (np.array([None]), "is a ndarray"),
        (torch.ones(1, device="meta"), "on meta"),
    ],
)
def test_what_cannot_travel_is_named_before_the_first_step(manager, value, complaint):
    manager.register(state=(state := {"a": [0, value]}))
    with pytest.raises(TypeError, match=complaint):
        next(manager.steps())
    state.clear()
    assert next(manager.steps()).number == 0


def test_registration_mistakes(manager):
    with pytest.raises(TypeError, match="keep it in a dict"):
        manager.register(epoch=3)
    manager.register(a={}, absent=None)
    with pytest.raises(ValueError, match="already registered"):
        manager.register(a={})
    next(manager.steps())
    with pytest.raises(ValueError, match="before the first step"):
        manager.register(b={})


def test_another_model_is_refused(job):
    def script(replica):
        replica.manager.register(model=torch.nn.Linear(2, 2 + replica.index))
        next(replica.manager.steps())

    with pytest.raises(stayline.RanksDisagreeError) as refusal:
        job.run(script, count=2)
    for part in ("weight: float32[2, 2]", "weight: float32[3, 2]", "run the same program"):
        assert part in str(refusal.value)


def test_a_tensor_of_another_shape_is_named(job):
    def script(replica):
        replica.manager.register(table=torch.zeros(4, 2 + replica.index))
        next(replica.manager.steps())

    with pytest.raises(stayline.RanksDisagreeError) as refusal:
        job.run(script, count=2)
    for part in ("the tensor table", "float32[4, 2]", "float32[4, 3]"):
        assert part in str(refusal.value)


def test_the_audit_names_the_tensor_that_differs(job):
    def script(replica):
        replica.manager.register(model=(model := make_model()))
        for step in replica.steps(3):
            with step:
                pass
            model[2].bias.data += replica.index

    with pytest.raises(stayline.RanksDisagreeError, match=r"model\['2.bias'\]"):
        job.run(script, audit_steps=1)


def resume(manager, until):
    model = stayline.DistributedDataParallel(manager, make_model())
    optimizer = torch.optim.Adam(model.parameters())
    loader = stayline.DataLoader(make_data(20), global_batch=8)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    numbers = []
    with manager:
        for step in manager.steps(until):
            with step:
                for batch in loader:
                    loss_of(model, batch).backward()
            optimizer.step()
            numbers.append(step.number)
    return numbers, weights(model)


def test_a_job_resumes_from_its_checkpoint(job, tmp_path, monkeypatch):
    name = job.options["job"]
    resume(job.manager(checkpoint_dir=tmp_path), 4)
    monkeypatch.setenv("STAYLINE_RUN_ID", "a second run")
    numbers, resumed = resume(job.manager(checkpoint_dir=tmp_path), 7)
    assert numbers == [4, 5, 6]
    assert_identical([resumed, resume(job.manager(job=name + "2"), 7)[1]])


def test_a_checkpoint_of_format_1_opens(job, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/python-state-format-1", tmp_path / "copy")
    manager = job.manager(job="fixture", checkpoint_dir=folder)
    stream = stayline.StreamLoader(lambda _, cursor: range(cursor, 9), 2, replica_batch=3)
    manager.register(state=(state := {}), stream=stream)
    assert next(manager.steps()).number == manager.batches_committed() == 1
    assert stream.cursors == [2, 1]
    assert_same(state, everything())


def test_a_tensor_in_two_places_can_heal_to_two_values(job):
    def script(replica):
        replica.manager.register(sums=(sums := [torch.zeros(())] * 2))
        for step in replica.steps(6):
            with step:
                replica.may_die(step.number)
            if step.committed:
                sums[:] = sums[0] + 1, sums[1] + 100
        return [float(total) for total in sums]

    assert job.run(script, die_at=1, rejoin_at=3) == [[6, 600]] * 3
