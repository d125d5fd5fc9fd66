"""Two hosts, which reach the lighthouse and each other through a router, and have a direct link."""

import json
import subprocess

import pytest

from harness import PROGRAMS
from network import LIGHTHOUSE, Network

WORDS, STEPS = 1 << 20, 300
STATE_BYTES = WORDS * 8


@pytest.fixture
def network():
    with Network("ab") as network:
        yield network


def traffic(network, interface):
    command = [*network.on("a"), "ip", "-json", "-stats", "link", "show", interface]
    [link] = json.loads(subprocess.check_output(command))
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def start(lighthouse, network, host, **variables):
    on = network.on(host)
    return lighthouse.replica(host, WORDS, STEPS, on=on, STAYLINE_MIN_REPLICAS=2, **variables)


def train(lighthouse, network, **variables):
    replicas = [start(lighthouse, network, host, **variables) for host in "ab"]
    assert len({replica.says(rf"result {STEPS} (\w+)")[1] for replica in replicas}) == 1
    return [replica.says(r"peers will find it at (\S+)")[1] for replica in replicas]


def on_router(machine, network):
    return machine.lighthouse(bind=f"{LIGHTHOUSE}:0", on=network.on("router"), timeout_ms=2000)


def test_replicas_advertise_their_route_to_the_lighthouse(machine, network):
    network.link("direct", {"a": "10.78.0.1/24", "b": "10.78.0.2/24"})
    assert train(on_router(machine, network), network) == [network.address(h) for h in "ab"]
    assert traffic(network, "eth0") > STATE_BYTES
    assert traffic(network, "direct") < 10_000


def test_the_interface_steers_collectives_and_healing(machine, network):
    network.link("direct", {"a": "10.78.0.1/24", "b": "10.78.0.2/24"})
    network.block([("a", "b"), ("b", "a")])
    found = train(on_router(machine, network), network, STAYLINE_INTERFACE="direct")
    assert found == ["10.78.0.1", "10.78.0.2"]
    assert traffic(network, "direct") > STATE_BYTES


def test_ipv6(machine, network):
    network.link("direct", {"a": "fd77::1/64", "b": "fd77::2/64"})
    lighthouse = machine.lighthouse(bind="[fd77::1]:0", on=network.on("a"), timeout_ms=2000)
    assert train(lighthouse, network) == ["fd77::1", "fd77::2"]


def test_an_unreachable_address_is_named(machine, network):
    network.link("direct", {"a": "10.78.0.1/24", "b": "10.79.0.2/24"})
    lighthouse = on_router(machine, network)
    a, b = (start(lighthouse, network, host, STAYLINE_INTERFACE="direct") for host in "ab")
    # Their random ids decide which of the two calls the other.
    for process in (a, b, lighthouse.process):
        process.says(r"(\(a\): 10\.78\.0\.1|\(b\): 10\.79\.0\.2):\d+.*unreachable")
    status = machine.start(
        *network.on("a"), PROGRAMS / "stayline", "status", "--lighthouse=10.99.0.1:7"
    )
    status.says(r"cannot reach the lighthouse at 10\.99\.0\.1:7")


@pytest.mark.parametrize(
    ("bind", "typed"),
    [
        ("127.0.0.1:0", ["localhost:{}", " http://127.0.0.1:{}/\n", "HTTP://localhost : {}"]),
        (" http://[::1]:0 ", ["[::1]:{}", "http://[::1]:{}"]),
    ],
)
def test_addresses_are_taken_as_people_type_them(machine, bind, typed):
    lighthouse = machine.lighthouse(bind=bind, timeout_ms=1000)
    for run, form in enumerate(typed):
        address = form.format(lighthouse.address.rpartition(":")[2])
        replica = lighthouse.replica("a", 10, 2, STAYLINE_LIGHTHOUSE=address, STAYLINE_JOB=run)
        replica.says("result 2")
