"""The time and the memory that `stayline export` takes. See docs/concepts/performance.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = "build/bin/stayline"
TENSOR_MIB = 128
JOB = f"""
import sys, torch, stayline
with stayline.Manager() as manager:
    manager.register(model=[torch.ones({TENSOR_MIB} << 18) for _ in range(int(sys.argv[1]))])
    for step in manager.steps(1):
        with step:
            pass
"""


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the peak resident set in MiB."""
    start = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} has failed")
    return time.monotonic() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, nargs="+", default=[1, 10])
    os.environ["STAYLINE_PYTHON"] = sys.executable
    print("| state | work | time | over a copy's | peak memory |")
    print("| ---: | --- | ---: | ---: | ---: |")
    for gib in parser.parse_args().gib:
        with tempfile.TemporaryDirectory() as name:
            saved, tensors = Path(name, "saved"), gib * 1024 // TENSOR_MIB
            launcher = PROGRAM, "run", "--replicas=1", "--cold_restarts", "--checkpoint_dir", saved
            measure(*launcher, "--", sys.executable, "-c", JOB, tensors)
            [file] = saved.glob("*.ckpt")
            copy, _ = measure(
                "dd", f"if={file}", f"of={name}/copy", "bs=8M", "conv=fsync", "status=none"
            )
            Path(name, "copy").unlink()
            for work in "listing", ".safetensors", ".pt":
                output = Path(name, "out" + work)
                writes = ["model", "-o", output] if work != "listing" else []
                seconds, memory = measure(PROGRAM, "export", saved, *writes)
                figures = f"{seconds:.1f} s | {seconds / copy:.2f} | {memory:.0f} MiB"
                print(f"| {gib} GiB | {work} | {figures} |", flush=True)
                output.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
