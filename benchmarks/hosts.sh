#!/usr/bin/env bash
# hosts.sh RATE COMMAND...: makes four network namespaces on one switch, each with a link of RATE in
# both directions, and runs the command with the start of their names in place of any {}. It takes root.
set -euo pipefail
rate=$1
prefix=stayline-$$-
switch=${prefix}switch
shift

clean_up() { for name in switch 0 1 2 3; do ip netns delete "$prefix$name"; done; }
trap clean_up EXIT

for name in switch 0 1 2 3; do ip netns add "$prefix$name"; done
ip -n "$switch" link add bridge type bridge
ip -n "$switch" link set bridge up
for i in 0 1 2 3; do
  ip -n "$switch" link add "port$i" type veth peer name uplink netns "$prefix$i"
  ip -n "$switch" link set "port$i" master bridge up
  ip -n "$prefix$i" address add "10.77.0.$((i + 1))/24" dev uplink
  ip -n "$prefix$i" link set lo up
  ip -n "$prefix$i" link set uplink up
  tc -n "$prefix$i" qdisc add dev uplink root tbf rate "$rate" burst 128kb latency 100ms
  tc -n "$switch" qdisc add dev "port$i" root tbf rate "$rate" burst 128kb latency 100ms
done
"${@//\{\}/$prefix}"
