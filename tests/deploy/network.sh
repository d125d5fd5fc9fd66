# shellcheck shell=bash
# Hosts for the checks in this folder: network namespaces on one bridge. A check that sources this
# must have a network and mounts of its own, as under scripts/deploy-check.

# add_hosts NAME...: they get 10.0.0.1 and so on, and the check itself 10.0.0.100. As on Debian and
# Ubuntu, a host's own name stands for loopback there. Its files are in the current folder.
add_hosts() {
  hosts=("$@")
  mount -t tmpfs tmpfs /run # For the names of the namespaces.
  ip link add switch up type bridge
  ip address add 10.0.0.100/24 dev switch
  echo 127.0.0.1 localhost >hosts
  local host number=0
  for host; do
    ip netns add "$host"
    ip link add name "$host" up master switch type veth peer eth0 netns "$host"
    ip -n "$host" address add "10.0.0.$((++number))/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
    echo "10.0.0.$number $host" >>hosts
  done
  for host; do sed "s/.* $host$/127.0.1.1 $host/" hosts >"hosts-$host"; done
  mount --bind hosts /etc/hosts
}

# on HOST COMMAND... &: runs it there, in the place of the background shell.
on() {
  # shellcheck disable=SC2016
  exec nsenter --net="/run/netns/$1" unshare --mount --uts \
    sh -c 'hostname "$0" && mount --bind "hosts-$0" /etc/hosts && exec "$@"' "$@"
}

# cut_off HOST: as when it loses its power, no peer sees a socket close, and nothing gets to save.
# Its processes are only stopped, since peers on this kernel would learn at once of their deaths.
cut_off() {
  ip link set dev "$1" down
  ip netns pids "$1" | xargs kill -STOP || true
}

is_empty() {
  ip netns pids "$1" | xargs --no-run-if-empty kill -KILL
  [[ -z $(ip netns pids "$1") ]]
}

empty_hosts() {
  local host
  for host in "${hosts[@]}"; do await is_empty "$host"; done
}
