"""A job that is resumed with other numbers of replicas and shards trains on as one process does."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import stayline
from ranks import Ranks
from support import DEVICE, assert_near, loss_of, make_data, make_model

DATA, BATCH = make_data(60), 6


@pytest.fixture(scope="module")
def processes():
    """By the replica's number of shards, and then by replica."""
    processes = {1: [Ranks(1), Ranks(1)], 2: [Ranks(2)], 3: [Ranks(3)]}
    yield processes
    for replicas in processes.values():
        for ranks in replicas:
            ranks.close()


@pytest.fixture
def run(job, processes, tmp_path):
    """Runs a job in the test's folder, and gives what its first process returns."""

    def run(script, *arguments, shards=1, replicas=1):
        options = job.options | {"checkpoint_dir": str(tmp_path), "min_replica_size": replicas}
        options |= {"world_size": shards}

        def replica(index):
            named = options | {"replica_id": f"replica-{index}"}
            return processes[shards][index].run(script, named, run_id, *arguments)

        run_id = uuid.uuid4().hex
        with ThreadPoolExecutor(replicas) as threads:
            first, *_ = threads.map(replica, range(replicas))
        return first[0]

    return run


def manager_of(rank, options, run_id):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAYLINE_RUN_ID", run_id)
        return stayline.Manager(stayline.ProcessGroupGloo(), **options, rank=rank)


def network(seed=0, width=7):
    """Its rows do not divide evenly, of the last layer some shards have nothing, and two tie."""
    layers = nn.Linear(5, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)
    layers[3].weight = layers[1].weight
    return make_model(*layers, nn.Linear(width, 1), seed=seed)


def updaters(model):
    biases = [p for p in model.parameters() if p.dim() == 1]
    others = [p for p in model.parameters() if p.dim() > 1]
    optimizer = torch.optim.AdamW([{"params": biases, "lr": 0.01}, {"params": others}], 0.05)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def flat(tensors):
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return torch.cat([t.detach().flatten().cpu() for t in whole])


def average(kept, model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            kept[name] = (kept.get(name, parameter) + parameter) / 2


def oracle(steps, style="objects"):
    model, kept = network(), {}
    optimizer, scheduler = updaters(model)
    if style == "dcp":
        get_state_dict(model, optimizer)  # It counts a step, to make the optimizer's state.
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, DATA[step * BATCH : (step + 1) * BATCH]).backward()
        optimizer.step()
        scheduler.step()
        average(kept, model)
    return flat(model.parameters()), flat(kept.values())


def train(rank, options, run_id, sharded, steps, style="objects", width=7):
    with manager_of(rank, options, run_id) as manager:
        # Only the checkpoint can put a later run's weights right.
        plain, kept = network(seed=steps - 2, width=width), {}
        if sharded:
            model = stayline.hybrid_shard(manager, plain, [plain[0]], device=DEVICE.type)
        else:
            model = stayline.DistributedDataParallel(manager, plain)
        optimizer, scheduler = updaters(model)
        loader = stayline.DataLoader(DATA, global_batch=BATCH, shuffle=False)
        if style == "objects":
            manager.register(model=model, optimizer=optimizer)
        elif style == "callbacks":

            def load(state):
                model.load_state_dict(state["model"])
                optimizer.load_state_dict(state["optim"])

            manager.register_state_dict_fn(
                "default",
                load,
                lambda: {"model": model.state_dict(), "optim": optimizer.state_dict()},
            )
        else:
            manager.register_state_dict_fn(
                "default",
                lambda s: set_state_dict(
                    plain, optimizer, model_state_dict=s[0], optim_state_dict=s[1]
                ),
                lambda: get_state_dict(plain, optimizer),
            )
        manager.register(scheduler=scheduler, loader=loader)
        if style == "objects":
            manager.register(kept=kept)
        taken = []
        for step in manager.steps(steps):
            with step:
                for batch in loader:
                    loss_of(model, batch).backward()
            if step.committed:
                optimizer.step()
                scheduler.step()
                taken.append(step.number)
                if style == "objects" and sharded == "with an average":
                    average(kept, plain)
        return taken, flat(plain.parameters()), flat(kept.values()) if kept else None


def test_from_ddp_to_hsdp_and_back_with_any_numbers_of_shards_and_replicas(run, tmp_path):
    stages = [(False, 1, 2), (True, 2, 1), (True, 3, 1), (True, 1, 2), (False, 1, 1)]
    for stage, (sharded, shards, replicas) in enumerate(stages):
        steps = 2 * stage + 2
        taken, weights, _ = run(train, sharded, steps, shards=shards, replicas=replicas)
        assert taken == [steps - 2, steps - 1]
        assert_near(weights, oracle(steps)[0], 1e-10)
    assert len(list(tmp_path.glob("*.ckpt"))) <= 3, "the files of former shards are pruned"


@pytest.mark.parametrize("style", ["callbacks", "dcp"])
def test_state_that_callbacks_give(run, style):
    for steps, sharded, shards in (2, False, 1), (4, True, 2), (6, False, 1):
        taken, weights, _ = run(train, sharded, steps, style, shards=shards)
        assert taken == [steps - 2, steps - 1]
        assert_near(weights, oracle(steps, style)[0], 1e-10)


def test_dtensors_that_the_new_job_has_yet_to_make(run):
    run(train, "with an average", 2, shards=3)
    _, _, kept = run(train, "with an average", 4, shards=2)
    assert_near(kept, oracle(4)[1], 1e-10)


def refusal_of(rank, options, run_id, script, *arguments):
    with pytest.raises(stayline.RanksDisagreeError) as raised:
        script(rank, options, run_id, *arguments)
    return str(raised.value)


def hold(rank, options, run_id, tensor_of):
    with manager_of(rank, options, run_id) as manager:
        manager.register(table=tensor_of(dist.get_rank()))
        for step in manager.steps(1):
            with step:
                pass


def of_each_shard(rank):
    return torch.full([3], rank)


def of_floats(_):
    return torch.zeros(3)


def longer(_):
    return torch.full([4], 0)


def test_another_model_is_still_refused(run):
    run(train, False, 2)
    assert "settings differ" in run(refusal_of, train, True, 4, "objects", 8, shards=2)


def test_what_the_program_has_sharded_by_itself_is_refused(run):
    run(hold, of_each_shard, shards=2)
    assert "table differs between its shards" in run(refusal_of, hold, of_each_shard)


def test_a_tensor_of_another_shape_or_dtype_is_refused(run):
    run(hold, of_each_shard)
    for shards in 1, 2:
        assert "'int64[4]' here, and 'int64[3]'" in run(refusal_of, hold, longer, shards=shards)
        assert "'float32[3]' here" in run(refusal_of, hold, of_floats, shards=shards)
