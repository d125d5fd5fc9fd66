"""Hosts that can vanish: network namespaces, each linked to the one in which the benchmark runs."""

import ctypes
import os
import subprocess

HOME = "10.78.0.1"
CLONE_NEWNET = 0x40000000


def ip(pid: int, *commands: str) -> None:
    """Runs them in that process's network."""
    command = ["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"]
    subprocess.run(command, input="\n".join(commands), text=True, check=True, timeout=30)


def prepare() -> None:
    ip(os.getpid(), f"address replace {HOME}/32 dev lo")


def move_out() -> None:
    """Puts this process, which must have no threads yet, on a host of its own."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    own, parent = os.getpid(), os.getppid()
    address, link = f"10.79.{own >> 8 & 255}.{own & 255}", f"to{own}"
    ip(
        own,
        f"link add eth0 type veth peer name {link} netns {parent}",
        f"address add {address} peer {HOME} dev eth0",
        "link set eth0 up",
    )
    ip(parent, f"address add {HOME} peer {address} dev {link}", f"link set {link} up")


def cut_off(pid: int) -> None:
    """From now on nothing comes from that process's host, and what goes to it is dropped."""
    ip(pid, "address flush dev eth0")
