"""What can be checked of a block without running it: its syntax, and the names that it uses."""

import ast
import functools
import json
import re
import shlex
import subprocess
import sys

import yaml

import stayline
from blocks import Block
from support import PATIENCE, PROGRAMS

_COMMAND = re.compile(r"(?<![\w./-])(stayline-lighthouse|stayline [a-z]+)\b(.*)")


def check(block: Block) -> None:
    match block.language:
        case "python":
            _check_python(block.text)
        case "sh":
            _check_shell(block.text)
        case "json":
            json.loads(block.text)
        case "yaml":
            list(yaml.safe_load_all(block.text))


def _check_python(text: str) -> None:
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Attribute(ast.Name("stayline"), "accelerate" | "lightning" | "transformers"):
                pass  # They take seconds to import.
            case ast.Attribute(ast.Name("stayline"), name):
                assert hasattr(stayline, name), f"there is no stayline.{name}"


def _check_shell(text: str) -> None:
    subprocess.run(["bash", "-n"], input=text, text=True, check=True, timeout=PATIENCE)
    for line in text.replace("\\\n", " ").splitlines():
        if found := _COMMAND.search(" ".join(shlex.shlex(line, punctuation_chars=True))):
            command, arguments = found.groups()
            if command in _commands():
                own = re.split(r" (?:--|[|;&]+) ", arguments)[0]
                unknown = _flags_in(own) - _flags_of(command)
                assert not unknown, f"{command} has no {', '.join(unknown)}"
            else:
                assert found.start() > 0, f"there is no command {command}"


def _flags_in(text: str) -> set[str]:
    return {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--(\w[\w-]*)", text)}


@functools.cache
def _commands() -> set[str]:
    listed = re.findall(r"(?m)^  ([a-z]+)  ", _help("stayline"))
    return {"stayline-lighthouse", *(f"stayline {name}" for name in listed)}


@functools.cache
def _flags_of(command: str) -> set[str]:
    return _flags_in(_help(command))


def _help(command: str) -> str:
    program, *arguments = command.split()
    return subprocess.check_output(
        ["env", f"STAYLINE_PYTHON={sys.executable}", PROGRAMS / program, *arguments, "--help"],
        text=True,
        timeout=PATIENCE,
    )
