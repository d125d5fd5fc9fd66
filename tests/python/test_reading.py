"""Checkpoints that are read and exported with no job."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import stayline
from ranks import Ranks
from stayline import _export
from support import PROGRAMS, ROOT, assert_near, eventually, loss_of, make_data, make_model, weights
from test_state import assert_same, everything

DATA = make_data(12)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved ünïcode"


@pytest.fixture
def save(job, folder):
    """Gives the file of the last of these steps."""

    def save(steps=1, **state):
        with job.manager(checkpoint_dir=folder, checkpoint_steps=1) as manager:
            manager.register(**state)
            for step in manager.steps(steps):
                with step:
                    pass
        return max(folder.glob("*.ckpt"))

    return save


@pytest.fixture
def export(capsys):
    def export(*arguments):
        _export.main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return export


def train(manager, network, optimizer, until):
    model = stayline.DistributedDataParallel(manager, network)
    loader = stayline.DataLoader(DATA, global_batch=12)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    for step in manager.steps(until):
        with step:
            for batch in loader:
                loss_of(model, batch).backward()
        if step.committed:
            optimizer.step()
    return loader


def plainly(steps, model=None, optimizer=None):
    model = model or make_model()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, DATA.tensors).backward()
        optimizer.step()
    return model, optimizer


def flip(path, wanted):
    data = bytearray(path.read_bytes())
    data[data.rindex(wanted)] ^= 1
    path.write_bytes(data)


def test_plain_pytorch_trains_on_from_a_jobs_checkpoint(job, folder):
    with job.manager(checkpoint_dir=folder) as manager:
        position = train(manager, *plainly(0), until=3).state_dict()
    state = stayline.load_checkpoint(folder)
    assert list(state) == ["loader", "model", "optimizer"]
    assert state["loader"] == position
    model, optimizer = plainly(0, make_model(seed=5))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert_near(weights(plainly(2, model, optimizer)[0]), weights(plainly(5)[0]))


@pytest.mark.parametrize("kind", ["torch.save", "DCP"])
def test_a_job_trains_on_from_another_kind_of_checkpoint(job, tmp_path, kind):
    def described(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    earlier = plainly(3)
    torch.save([part.state_dict() for part in earlier], tmp_path / "plain.pt")
    dcp.save(described(*earlier), checkpoint_id=tmp_path / "dcp", no_dist=True)

    def script(replica):
        model, optimizer = plainly(0, make_model(seed=5))
        if kind == "DCP":
            dcp.load(
                state := described(model, optimizer), checkpoint_id=tmp_path / "dcp", no_dist=True
            )
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        else:
            for part, state in zip(
                (model, optimizer), torch.load(tmp_path / "plain.pt"), strict=True
            ):
                part.load_state_dict(state)
        replica.manager.load_state_dict({"step": 3, "batches_committed": 0})
        train(replica.manager, model, optimizer, until=5)
        return weights(model)

    for result in job.run(script, count=2):
        assert_near(result, weights(plainly(5)[0]))


def test_the_files_of_earlier_releases_open():
    data = ROOT / "tests/data"
    state = stayline.load_checkpoint(data / "python-state-format-1")
    assert_same(state["state"], everything())
    assert state["state"]["tied"][0] is state["state"]["tied"][1]
    assert stayline.load_checkpoint(data / "checkpoint-format-1") == {"state": 103}

    state = stayline.load_checkpoint(data / "sharded-format-1")
    model, optimizer = plainly(0, make_model(seed=5))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert_near(weights(plainly(2, model, optimizer)[0]), weights(plainly(5)[0]))


class Residual(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


@pytest.mark.parametrize("plain", [make_model, lambda: Residual(make_model())], ids=["", "module"])
def test_a_wrapped_models_keys_are_the_plain_ones(job, folder, plain):
    def compiled(module):
        return torch.compile(module, backend="eager")

    with job.manager(checkpoint_dir=folder) as manager:

        def wrapped(module):
            return stayline.DistributedDataParallel(manager, module)

        manager.register(a=plain(), b=wrapped(plain()), c=compiled(wrapped(plain())))
        # With its only child called `module`, these could not be told from `c`.
        if plain is make_model:
            manager.register(d=wrapped(compiled(plain())), e=compiled(plain()))
        inner = wrapped(plain())
        manager.set_state_dict_fns(print, lambda: {"model": inner.state_dict()})
        for step in manager.steps(1):
            with step:
                pass
    state = stayline.load_checkpoint(folder)
    for found in [state.pop("default")["model"], *state.values()]:
        assert_same(found, plain().cpu().state_dict())


def test_one_name_is_read_without_the_rest(save):
    marked = torch.frombuffer(bytearray(b"these bytes go bad"), dtype=torch.uint8)
    path = save(large=torch.arange(300_000), other=marked, small={"a": 1})
    flip(path, b"these bytes")
    assert torch.equal(stayline.load_checkpoint(path, "large")["large"], torch.arange(300_000))
    assert stayline.load_checkpoint(path, ["small"]) == {"small": {"a": 1}}
    with pytest.raises(stayline.CorruptError, match=f"{path}: 'other' fails its checksum"):
        stayline.load_checkpoint(path)
    with pytest.raises(stayline.BadArgumentError, match=r"no 'modle'; it has \['large', 'other',"):
        stayline.load_checkpoint(path, "modle")


def test_a_folder_gives_its_newest_complete_one(save, folder, export, caplog, monkeypatch):
    # Only a run's last checkpoint is sure to be saved, however slow the disk is.
    save(2, state={"a": 1})
    monkeypatch.setenv("STAYLINE_RUN_ID", "a second run")
    newest = save(3, state={"a": 1})
    shutil.copy(newest, folder / newest.name.replace("3-", "9-", 1).replace("ckpt", "ckpt.draft-1"))
    assert export(folder).startswith("step 3 ")
    os.truncate(newest, newest.stat().st_size - 1)
    assert export(folder).startswith("step 2 ")
    eventually(lambda: f"passed over: {newest}: it is cut short" in caplog.text)


def test_what_is_no_checkpoint_is_named(save, tmp_path):
    whole = save(state=torch.ones(3)).read_bytes()
    torch.save({}, tmp_path / "theirs.pt")
    (tmp_path / "empty").mkdir()
    (tmp_path / "short").write_bytes(whole[:-5])
    (tmp_path / "later").write_bytes(whole[:8] + b"\2\0\0\0\xfd" + whole[13:])
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("theirs.pt", "not a Stayline checkpoint"),
        ("empty", "holds no checkpoint"),
        ("pipe", "holds no checkpoint"),
        ("missing", "No such file"),
        ("short", "cut short"),
        ("later", "format 2"),
    ]:
        with pytest.raises(stayline.StaylineError, match=f"{tmp_path / name}.*{message}"):
            stayline.load_checkpoint(tmp_path / name)


def part_of(shape, mesh):
    return {"dtensor": [{"tensor": 0}, shape, [1], mesh, [], [["Shard", 0]]]}


@pytest.mark.parametrize(
    ("dtype", "shape", "tree"),
    [
        ("uint8", [2**50], {"tensor": 0}),
        ("uint8", [-2, -2], {"tensor": 0}),
        ("load", [4], {"tensor": 0}),
        ("uint8", [4], {"tensor": 7}),
        ("uint8", [4], {"eval": "1"}),
        ("uint8", [4], {"numpy": [{"tensor": 0}, "O", [1]]}),
        ("uint8", [4], part_of([2**50], [0])),
        ("uint8", [4], part_of([400], [0] * 100)),
        ("uint8", [4], part_of([8], [0, 1])),
    ],
)
def test_a_description_that_is_nonsense_is_refused(save, monkeypatch, dtype, shape, tree):
    piece = stayline._state._registry.Piece
    honest, spec = piece.save, ["x", dtype, shape, list(range(len(shape))), False, False]
    text = json.dumps({"format": 1, "tensors": [spec], "tree": tree})
    monkeypatch.setattr(
        piece, "save", lambda p: (text, honest(p)[1]) if p.name == "x" else honest(p)
    )
    path = save(x=torch.zeros(4, dtype=torch.uint8))
    with pytest.raises(stayline.CorruptError, match=f"{path}: cannot read 'x'"):
        stayline.load_checkpoint(path)


def save_shards(rank, options, folder):
    """Four, whose sizes do not divide the tensors'."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = make_model(nn.Linear(5, 12), nn.Linear(12, 3)).cpu()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    grid = torch.arange(15.0).reshape(3, 5)
    ways = [Shard(0), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Shard(1)], [Replicate()] * 2
    spread = [distribute_tensor(grid, mesh, way) for way in ways]
    with stayline.Manager(
        **options, replica_id="a", rank=rank, world_size=4, checkpoint_dir=folder
    ) as manager:
        manager.register(
            model=model.state_dict(),
            spread=[*spread, spread[0]],
            stages={
                f"stage {rank // 2}": distribute_tensor(
                    grid + rank // 2, mesh["tensor"], [Shard(0)]
                )
            },
            own=torch.tensor(rank),
            partial=spread[0].from_local(grid, mesh, [Partial(), Replicate()]),
        )
        for step in manager.steps(1):
            with step:
                pass


def test_shards_are_put_together(job, folder, export, caplog):
    ranks = Ranks(4)
    try:
        ranks.run(save_shards, job.options, folder)
    finally:
        ranks.close()
    files, grid = sorted(folder.glob("*.ckpt")), torch.arange(15.0).reshape(3, 5)
    state = stayline.load_checkpoint(files[2], ["model", "spread", "stages"])
    assert_same(state["model"], make_model(nn.Linear(5, 12), nn.Linear(12, 3)).cpu().state_dict())
    assert_same(state["spread"], [grid] * 5)
    assert state["spread"][0] is state["spread"][4]
    assert_same(state["stages"], {"stage 0": grid, "stage 1": grid + 1})
    assert "differs" not in caplog.text

    assert stayline.load_checkpoint(folder, "own") == {"own": 0}
    assert "own differs between the shards" in caplog.text
    with pytest.raises(stayline.UnsupportedError, match="Partial"):
        stayline.load_checkpoint(folder, "partial")
    last = stayline.load_checkpoint(folder, shard=3)
    assert_same([last["own"], last["spread"][2]], [torch.tensor(3), grid[:, 3:]])
    assert "in 4 shards" in export(folder, "model")

    files[1].unlink()
    with pytest.raises(stayline.StaylineError, match=f"{files[1]}: cannot open it"):
        stayline.load_checkpoint(folder)


def test_the_command_lists_what_there_is(save, folder, export):
    save(2, model=nn.Linear(500, 2), odd={"\x1b": 0.5})
    (folder / "json.py").write_text("raise SystemExit('a module of the user has run')")
    listed = subprocess.check_output(
        [PROGRAMS / "stayline", "export", "."],
        cwd=folder,
        env=os.environ | {"STAYLINE_PYTHON": sys.executable},
        text=True,
    )
    assert listed.startswith("step 2 of job ")
    assert listed.splitlines()[1:] == ["  model  2 tensors, 4.01 kB", "  odd    no tensors"]
    assert export(folder, "odd").splitlines()[1:] == ["  ?  0.5"]
    assert export(folder, "model").splitlines()[1:] == [
        "  weight  float32[2, 500]",
        "  bias    float32[2]",
    ]


def test_an_exported_file_loads_with_weights_only(save, export, tmp_path):
    state = everything()
    del state["sparse"], state["plain"][5]
    path = save(state=state)
    export(path, "-o", tmp_path / "new" / "all.pt")
    found = torch.load(tmp_path / "new" / "all.pt", weights_only=True)["state"]
    assert zipfile.ZipFile(tmp_path / "new" / "all.pt").testzip() is None
    mapped = torch.load(tmp_path / "new" / "all.pt", mmap=True)["state"]
    assert [tensor.data_ptr() % 64 for tensor in mapped["types"]] == [0] * 4
    assert found["tied"][0] is found["tied"][1]
    assert_same(found.pop("containers"), (state["containers"][0], {1}, {"a"}, [1], {"a": [1]}))
    arrays = [torch.tensor(state["numpy"][0]), 2.0, torch.zeros(0, 2).double(), "ab"]
    assert_same(found.pop("numpy"), arrays)
    assert_same(found, {key: state[key] for key in found})
    assert len(found) == len(state) - 2


def test_exported_safetensors_are_the_librarys(save, export, tmp_path):
    state = {key: everything()[key] for key in ("module", "types", "shapes", "tied")}
    path = save(state=state)
    export(path, "state", "-o", tmp_path / "all.safetensors")
    found = safetensors.torch.load_file(tmp_path / "all.safetensors")
    expected = {f"module.{key}": tensor for key, tensor in state.pop("module").items()}
    expected |= {f"{key}.{i}": t for key, some in state.items() for i, t in enumerate(some)}
    assert_same(sorted(found.items()), sorted(expected.items()))
    export(path, "state/module", "-o", tmp_path / "part.safetensors")
    nn.BatchNorm1d(2).load_state_dict(safetensors.torch.load_file(tmp_path / "part.safetensors"))


def test_an_export_goes_through_a_link_and_keeps_the_mode(save, export, tmp_path):
    path = save(**{"a/b": {"counts": {np.int64(3): np.ones(2)}}})
    (tmp_path / "private.pt").touch(0o600)
    (tmp_path / "link.pt").symlink_to("private.pt")
    assert "1 tensor, 16 B" in export(path, "a/b/counts/", "-o", tmp_path / "link.pt")
    assert_same(torch.load(tmp_path / "private.pt"), {3: torch.ones(2).double()})
    assert (tmp_path / "private.pt").stat().st_mode & 0o777 == 0o600
    with pytest.raises(SystemExit, match=r"cannot write .*link.pt/x.pt"):
        export(path, "-o", tmp_path / "link.pt" / "x.pt")


def test_dilocos_global_weights_are_there(job, folder):
    model, inner = plainly(0)
    with job.manager(checkpoint_dir=folder) as manager:
        manager.register(model=model, optimizer=inner)
        outer = torch.optim.SGD(model.parameters(), 0.7)
        with stayline.DiLoCo(manager, model, inner, outer, 2, fragment_update_alpha=0.5) as diloco:
            plainly(4, model, inner)
        with diloco.global_weights():
            expected = [parameter.detach().cpu().clone() for parameter in model.parameters()]
    assert_same(stayline.load_checkpoint(folder)["stayline.syncs"]["weights"], [expected])


def test_an_export_that_fails_leaves_the_old_file(save, export, tmp_path):
    marked = torch.frombuffer(bytearray(b"these bytes go bad"), dtype=torch.uint8)
    path = save(
        bad=marked, rates={"rate": 0.5}, sparse=[torch.eye(2).to_sparse()], odd={frozenset(): 1}
    )
    flip(path, b"these bytes")
    (out := tmp_path / "out").mkdir()
    for part, name, message in [
        ("bad", "a.pt", "fails its checksum"),
        ("bad", "a.safetensors", "fails its checksum"),
        ("rates", "a.safetensors", "cannot hold rate, of type float"),
        ("rates/step", "a.pt", r"'rates' has no 'step'; it has \['rate'\]"),
        ("odd", "a.pt", "would refuse a value.*frozenset"),
        ("sparse", "a.pt", "is a sparse tensor"),
    ]:
        (out / name).write_text("old")
        with pytest.raises(SystemExit, match=message):
            export(path, part, "-o", out / name)
    assert [file.read_text() for file in out.iterdir()] == ["old", "old"]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_an_exported_transformer_loads_with_from_pretrained(save, export, tmp_path, name):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)).eval()
    export(save(model=model), "model", "-o", tmp_path / "out" / name)
    model.config.save_pretrained(tmp_path / "out")
    loaded, tokens = GPT2LMHeadModel.from_pretrained(tmp_path / "out"), torch.arange(9)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
