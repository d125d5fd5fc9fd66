"""`stayline export`: lists what a checkpoint holds, or writes a part of it for other programs."""

import argparse
import contextlib
import os
import signal
import sys
import uuid
from pathlib import Path
from typing import Any

from stayline._reading import _writers
from stayline._reading._checkpoint import Checkpoint
from stayline._reading._lazy import LazyTensor, leaves
from stayline.errors import BadArgumentError, StaylineError

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def _part(checkpoint: Checkpoint, part: str | None) -> Any:
    """`part` is a registered name, and then any keys within it, each after a slash."""
    if part is None:
        return {name: checkpoint.state(name) for name in checkpoint.names}
    fitting = (name for name in checkpoint.names if f"{part}/".startswith(f"{name}/"))
    name = max(fitting, key=len, default=part)
    state = checkpoint.state(name)
    for key in filter(None, part.removeprefix(name).split("/")):
        items = enumerate(state) if isinstance(state, list | tuple) else ()
        within = {str(k): item for k, item in (state.items() if isinstance(state, dict) else items)}
        if key not in within:
            raise BadArgumentError(f"{name!r} has no {key!r}; it has {list(within)[:20]}")
        name, state = f"{name}/{key}", within[key]
    return state


def _size(count: float) -> str:
    for unit in "B", "kB", "MB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


def _summary(state: object) -> str:
    tensors = {leaf for _, leaf in leaves(state) if isinstance(leaf, LazyTensor)}
    size = _size(sum(tensor.nbytes for tensor in tensors))
    return f"{len(tensors)} tensor{'s' * (len(tensors) > 1)}, {size}" if tensors else "no tensors"


def _describe(leaf: object) -> str:
    if isinstance(leaf, LazyTensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return text if len(text := repr(leaf)) <= 60 else text[:57] + "..."


def _show(line: str) -> None:
    print("".join(c if c.isprintable() else "?" for c in line))


def _list(checkpoint: Checkpoint, part: str | None) -> None:
    first, count = checkpoint.files[0], len(checkpoint.files)
    state = _part(checkpoint, part)
    if part is None:
        rows = [(name, _summary(value)) for name, value in state.items()]
    else:
        rows = [(key or part, _describe(leaf)) for key, leaf in leaves(state)]
    shards = f", in {count} shards" if count > 1 else ""
    _show(f"step {first.step} of job {os.fsdecode(first.job)}{shards}: {checkpoint.path()}")
    width = min(max((len(name) for name, _ in rows), default=0), 60)
    for name, text in rows:
        _show(f"  {name:{width}}  {text}")


def _write(checkpoint: Checkpoint, part: str | None, output: Path) -> None:
    """A failure leaves whatever `output` held before."""
    state = _part(checkpoint, part)
    target = output.resolve()
    if target.exists() and not target.is_file():
        raise BadArgumentError(f"cannot write {output}: it is not a file")
    draft = target.with_name(f"export-{uuid.uuid4().hex[:8]}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(target.stat().st_mode if target.exists() else 0o666)
        if output.suffix.lower() == ".safetensors":
            _writers.write_safetensors(state if isinstance(state, dict) else {part: state}, draft)
        else:
            _writers.write_torch(state, draft)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise StaylineError(f"cannot write {output}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    _show(f"wrote {output}: step {checkpoint.files[0].step}, {_summary(state)}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("stayline export", description=__doc__.partition(": ")[2])
    parser.add_argument("checkpoint", help="a file, or a folder for its newest complete one")
    parser.add_argument(
        "part", nargs="?", help="a registered name, such as model, or a key in one: default/model"
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="a .safetensors file, or a .pt file for torch.load"
    )
    parser.add_argument("--shard", type=int, help="take only this shard's own state")
    options = parser.parse_intermixed_args(arguments)
    if options.output is not None and options.output.suffix.lower() not in _SUFFIXES:
        parser.error(f"the output's name must end in one of {', '.join(_SUFFIXES)}")
    if options.output is None and (options.part or "").endswith(_SUFFIXES):
        parser.error(f"to write a file, give -o {options.part}")
    try:
        checkpoint = Checkpoint(options.checkpoint, options.shard)
        if options.output is None:
            _list(checkpoint, options.part)
        else:
            _write(checkpoint, options.part, options.output.expanduser())
    except StaylineError as error:
        sys.exit(f"stayline: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    main()
