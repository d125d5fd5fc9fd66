"""Hosts in network namespaces of our own, joined by a router in which links can be broken."""

import os
import subprocess

LIGHTHOUSE = "10.77.0.1"


def run(*command, script=None):
    subprocess.run(command, input=script, text=True, check=True, timeout=30)


class Network:
    """The lighthouse lives on the router. Nothing here has a route to anywhere else."""

    def __init__(self, hosts):
        self.prefix = f"stayline-{os.getpid()}"
        self.hosts = list(hosts)
        self.created = []

    def __enter__(self):
        try:
            self._create("router")
            self._ip("router", f"address add {LIGHTHOUSE}/32 dev lo")
            run(*self.on("router"), "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
            for number, host in enumerate(self.hosts, start=1):
                self._attach(host, number)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in self.created:
            run("ip", "netns", "delete", name)

    def on(self, host):
        """What to put before a command to run it on a host."""
        return ["nsenter", f"--net=/run/netns/{self.prefix}-{host}"]

    def address(self, host):
        return LIGHTHOUSE if host == "router" else f"10.77.{self.hosts.index(host) + 1}.2"

    def block(self, links, verdict="drop"):
        """Replaces the router's rules. Each link is one direction, as (from, to)."""
        rules = "\n".join(
            f"ip saddr {self.address(a)} ip daddr {self.address(b)} meta l4proto tcp {verdict}"
            for a, b in links
        )
        chains = "\n".join(
            f"chain {hook} {{\ntype filter hook {hook} priority 0\n{rules}\n}}"
            for hook in ("forward", "input", "output")
        )
        script = f"flush ruleset\ntable ip faults {{\n{chains}\n}}\n"
        run(*self.on("router"), "nft", "-f", "-", script=script)

    def link(self, name, addresses):
        """Joins two hosts directly. `addresses` has each one's, with the length of its prefix."""
        first, second = addresses
        self._ip(first, f"link add {name} type veth peer name {name} netns {self.prefix}-{second}")
        for host, address in addresses.items():
            at_once = " nodad" if ":" in address else ""
            self._ip(host, f"address add {address} dev {name}{at_once}", f"link set {name} up")
        # Asking for a link's state makes the kernel bring that up to date.
        for host in addresses:
            self._ip(host, f"link show {name}")

    def _create(self, host):
        run("ip", "netns", "add", f"{self.prefix}-{host}")
        self.created.append(f"{self.prefix}-{host}")
        self._ip(host, "link set lo up")

    def _attach(self, host, number):
        self._create(host)
        self._ip(
            "router",
            f"link add to{number} type veth peer name eth0 netns {self.prefix}-{host}",
            f"address add 10.77.{number}.1/24 dev to{number}",
            f"link set to{number} up",
        )
        self._ip(
            host,
            f"address add {self.address(host)}/24 dev eth0",
            "link set eth0 up",
            f"route add 10.77.0.0/16 via 10.77.{number}.1",
        )

    def _ip(self, host, *commands):
        run("ip", "-n", f"{self.prefix}-{host}", "-batch", "-", script="\n".join(commands))
