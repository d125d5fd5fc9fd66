#!/usr/bin/env bash
# Runs slow_link.py in two network namespaces, joined by 100 Mbit/s in each direction. It takes root,
# and `scripts/bench slow_link` calls it with a Python that has the package.
set -euo pipefail
python=$1
hosts=("stayline-$$-1" "stayline-$$-2")

clean_up() {
  jobs -p | xargs -r kill 2>/dev/null || true
  for host in "${hosts[@]}"; do ip netns delete "$host"; done
}
trap clean_up EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip -n "${hosts[0]}" link add slow type veth peer name slow netns "${hosts[1]}"
for i in 0 1; do
  ip -n "${hosts[i]}" address add "10.77.0.$((i + 1))/24" dev slow
  ip -n "${hosts[i]}" link set lo up
  ip -n "${hosts[i]}" link set slow up
  tc -n "${hosts[i]}" qdisc add dev slow root tbf rate 100mbit burst 32kb latency 50ms
done

export STAYLINE_LIGHTHOUSE=10.77.0.1:29510 STAYLINE_LOG=warn PYTHONPATH=build/python:examples/pytorch
ip netns exec "${hosts[0]}" build/bin/stayline-lighthouse --bind $STAYLINE_LIGHTHOUSE --insecure &
ip netns exec "${hosts[0]}" timeout 900 "$python" -B benchmarks/slow_link.py &
ip netns exec "${hosts[1]}" timeout 900 "$python" -B benchmarks/slow_link.py
wait $!
