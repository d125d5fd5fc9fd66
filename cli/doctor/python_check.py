"""The part of `stayline doctor` that needs Python. python.cc runs it with `python -c`.

Its arguments are the descriptor for the findings (see finding.h), the program's version, and the
requirements from pyproject.toml, such as "python>=3.10 torch>=2.10". It imports each package for
real, as a replica would. So that it can tell an old Python to go, it uses no newer syntax than 3.6.
"""

import json
import os
import platform
import re
import sys
from importlib import import_module
from importlib.util import find_spec

PIP = f"{sys.executable} -m pip install"
REINSTALL = f"Install the wheel of this release: {PIP} --force-reinstall --no-deps WHEEL"
TITLES = {"numpy": "NumPy", "torch": "PyTorch"}
TRAINERS = ("accelerate", "lightning", "pytorch_lightning", "transformers")


def tell(level: str, topic: str, text: str, fix: str = "") -> None:
    finding = {"level": level, "topic": topic, "text": text[:1000], "fix": fix}
    line = json.dumps(finding, ensure_ascii=False) + "\n"
    os.write(int(sys.argv[1]), line.encode(errors="replace"))


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def is_older(version: str, oldest: str) -> bool:
    found, wanted = ([int(n) for n in re.findall(r"\d+", text)] for text in (version, oldest))
    return found < wanted


def is_installed(name: str) -> bool:
    """A mere folder of that name, such as a checkout, does not count."""
    spec = find_spec(name)
    return spec is not None and spec.origin not in (None, "namespace")


def check_requirement(name: str, oldest: str) -> bool:
    title, wanted = TITLES.get(name, name), f"'{name}>={oldest}'"
    if not is_installed(name):
        tell("problem", title, "it is not installed", f"Run: {PIP} {wanted}")
        return False
    try:
        version = str(import_module(name).__version__)
    except Exception as error:
        fix = f"Run: {PIP} --force-reinstall {wanted}"
        tell("problem", title, f"it cannot be imported: {describe(error)}", fix)
        return False
    if is_older(version, oldest):
        text = f"{version}, and Stayline needs {oldest} or later"
        tell("problem", title, text, f"Run: {PIP} --upgrade {wanted}")
        return False
    tell("ok", title, version)
    return True


def check_package(release: str) -> bool:
    try:
        package = import_module("stayline")
    except Exception as error:
        tell("problem", "package", f"it cannot be imported: {describe(error)}", REINSTALL)
        return False
    text = f"stayline {package.__version__}, in {package.__path__[0]}"
    if package.__version__ != release:
        tell("problem", "package", f"{text}, but this command is of {release}", REINSTALL)
        return False
    tell("ok", "package", text)
    return True


def check_trainer(name: str) -> None:
    """An adapter refuses to load on a release that it cannot work with. That is only a warning,
    as a job need not use every trainer that is installed."""
    adapter = name.replace("pytorch_", "")
    if not is_installed(name) or f"stayline.{adapter}" in sys.modules:
        return
    try:
        version = import_module(name).__version__
        import_module(f"stayline.{adapter}")
    except Exception as error:
        fix = f"If your job uses it, run: {PIP} --upgrade {name}"
        advises = isinstance(error, import_module("stayline").UnsupportedError)
        tell("warning", adapter, *((str(error), "") if advises else (describe(error), fix)))
    else:
        tell("ok", adapter, version)


def check_gpus() -> None:
    """What PyTorch makes of them. The program's own check of the devices follows."""
    torch, stayline = import_module("torch"), import_module("stayline")
    if not torch.cuda.is_available() and os.path.exists("/dev/nvidiactl"):
        built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        fix = "Install a PyTorch for the CUDA version that `nvidia-smi` shows, or an earlier one."
        tell("warning", "PyTorch", f"it finds no GPU, and is built for {built_for}", fix)
    try:
        if import_module("stayline.process_group")._uses_nccl(None):
            stayline.ProcessGroupWrapper(route_to="127.0.0.1:1").size()  # This loads NCCL.
            tell("ok", "NCCL", "it loads beside PyTorch")
    except stayline.BadArgumentError:
        pass  # The check of the variables has reported it.
    except stayline.StaylineError as error:
        fix = "Install a PyTorch for CUDA, which brings NCCL, or set STAYLINE_BACKEND=host."
        tell("problem", "NCCL", str(error), fix)


def main(release: str, requirements: str) -> None:
    oldest = dict(requirement.split(">=") for requirement in requirements.split())
    needed = oldest.pop("python")
    python = f"{platform.python_version()}, {sys.executable}"
    is_supported = not is_older(platform.python_version(), needed)
    if not is_installed("stayline"):
        fix = f"For PyTorch, install its wheel with Python {needed} or later; C++ needs none."
        tell("warning", "Python", f"{python}, has no package stayline", fix)
    elif not is_supported:
        tell("problem", "Python", python, f"Install Stayline in Python {needed} or later.")
    else:
        tell("ok", "Python", python)
        found = [check_requirement(*requirement) for requirement in oldest.items()]
        if all(found) and check_package(release):
            for trainer in TRAINERS:
                check_trainer(trainer)
            check_gpus()


if __name__ == "__main__":
    # Before 3.11, Python ignores PYTHONSAFEPATH, and looks in the current folder first.
    sys.path = [folder for folder in sys.path if folder]
    main(*sys.argv[2:])
