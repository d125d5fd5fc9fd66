"""The faults of a chaos run. Each returns the function that lifts it, if it needs lifting."""

import signal

from cluster import STOP_SIGNALS

# This replica is never killed, so that a leak has all of the run to show in it.
ELDER = "a"


class Faults:
    def __init__(self, cluster, random):
        self.cluster, self.network, self.random = cluster, cluster.network, random
        self.flipped = set()
        self.draining = []

    def kill_shard(self):
        shard = self.random.choice(self.cluster.replicas[self._mortal()])
        shard.kill()
        shard.wait()  # Or its sibling's last commit could pass for the replica's return.

    def kill_replica(self):
        self.cluster.end(self._mortal())

    def drain(self):
        name, number = self._mortal(), self.random.choice(STOP_SIGNALS)
        self.draining += self.cluster.replicas[name]
        self.cluster.signal(name, number)
        if number != signal.SIGINT:
            self.cluster.signal(name, number)

    def await_drains(self):
        """A replica may commit another step before it leaves, and so seem to be back already."""

        def over():
            self.cluster.restart_the_dead()
            return all(process.poll() is not None for process in self.draining)

        self.cluster.wait("the drained to exit", over)
        self.draining = []

    def full_disk(self):
        return self.cluster.fill_disk()

    def veto(self):
        self.random.choice(self.cluster.replicas[self._any()]).send_signal(signal.SIGURG)

    def non_finite_gradient(self):
        self.random.choice(self.cluster.replicas[self._any()]).send_signal(signal.SIGALRM)

    def flip_bit(self):
        """It must be found and healed. A second in one incarnation would rightly stop the job."""
        name = self._mortal()
        if self.cluster.replicas[name][0].pid in self.flipped:
            self.cluster.end(name)
            self.cluster.await_training(len(self.cluster.names))
        self.flipped.add(self.cluster.replicas[name][0].pid)
        self.cluster.mended.pop(name, None)
        self.random.choice(self.cluster.replicas[name]).send_signal(signal.SIGXCPU)
        self.cluster.await_damage(name)

    def hang(self):
        """The training thread of one shard. The others must leave its replica out, and commit."""
        name = self._any()
        shard = self.random.choice(self.cluster.replicas[name])
        # A busy machine, or the last round's partition, may cost it its place before it is late.
        ways = "is left out: it has kept|sent no heartbeat|lost its connection|did not reconnect"
        left_out = self.cluster.await_line("lighthouse", f"default: {name} ({ways})")
        shard.send_signal(signal.SIGPROF)
        left_out()
        self.cluster.await_training(len(self.cluster.names) - 1)
        return lambda: shard.send_signal(signal.SIGPWR)

    def straggle(self):
        """Its share must shrink."""
        shard = self.random.choice(self.cluster.replicas[self._any()])
        shard.send_signal(signal.SIGSTKFLT)
        if not self.cluster.keep_steps:
            self.cluster.await_share_of(2)
        return lambda: shard.send_signal(signal.SIGSTKFLT)

    def freeze_shard(self):
        return self._freeze([self.random.choice(self.cluster.replicas[self._mortal()])])

    def freeze_replica(self):
        return self._freeze(self.cluster.replicas[self._any()])

    def pause_lighthouse(self):
        return self._freeze([self.cluster.lighthouse])

    def restart_lighthouse(self):
        self.cluster.stop_lighthouse()
        return self.cluster.start_lighthouse

    def reset_connections(self):
        a, b = self.random.sample([*self.cluster.names, "router"], 2)
        return self._block([(a, b), (b, a)], "reject with tcp reset")

    def partition_one_way(self):
        return self._block([self.random.sample([*self.cluster.names, "router"], 2)])

    def partition(self):
        hosts = [*self.cluster.names, "router"]
        self.random.shuffle(hosts)
        cut = self.random.randrange(1, len(hosts))
        links = [(a, b) for a in hosts[:cut] for b in hosts[cut:]]
        return self._block(links + [(b, a) for a, b in links])

    def break_link_for_good(self):
        """Both ends still reach the lighthouse. One must be left out, and the rest must commit."""
        a, b = self.random.sample(self.cluster.names, 2)
        verdict = self.random.choice(["drop", "reject with tcp reset"])
        lift = self._block([(a, b), (b, a)], verdict)
        self.cluster.await_training(len(self.cluster.names) - 1)
        return lift

    def _any(self):
        return self.random.choice(self.cluster.names)

    def _mortal(self):
        return self.random.choice([name for name in self.cluster.names if name != ELDER])

    def _block(self, links, verdict="drop"):
        self.network.block(links, verdict)
        return lambda: self.network.block([])

    @staticmethod
    def _freeze(processes):
        def send(number):
            for process in processes:
                process.send_signal(number)

        send(signal.SIGSTOP)
        return lambda: send(signal.SIGCONT)


# How often each is drawn, and what it has to itself while it lasts.
KINDS = {
    "kill_shard": (12, "process"),
    "kill_replica": (12, "process"),
    "drain": (6, "process"),
    "full_disk": (6, "disk"),
    "veto": (4, "step"),
    "non_finite_gradient": (4, "gradient"),
    "flip_bit": (4, "all"),
    "hang": (1, "all"),
    "straggle": (1, "all"),
    "freeze_shard": (6, "freezer"),
    "freeze_replica": (10, "freezer"),
    "pause_lighthouse": (4, "lighthouse"),
    "restart_lighthouse": (10, "lighthouse"),
    "reset_connections": (12, "network"),
    "partition_one_way": (8, "network"),
    "partition": (10, "network"),
    "break_link_for_good": (0.5, "all"),
}
