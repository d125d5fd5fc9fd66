"""What the chaos programs have in common."""

import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path


def parse(parser):
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    return parser.parse_args()


def run_in_a_folder(run, options):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    folder = Path(tempfile.mkdtemp(prefix="stayline-chaos-"))
    print(f"Seed {options.seed}. If the run fails, its logs stay in {folder}.", flush=True)
    run(options, folder)
    shutil.rmtree(folder)
