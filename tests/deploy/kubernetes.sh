#!/usr/bin/env bash
# Gives deploy/kubernetes to a real API server, with its state in the folder $1. There is no node, so
# nothing runs. It is for scripts/deploy-check.
set -euo pipefail
manifests=$PWD/deploy/kubernetes
cd "$1"
openssl genrsa -out accounts.key 2048
echo 'check,check,check,system:masters' >tokens.csv
etcd --data-dir etcd &>etcd.log &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates \
  --bind-address 127.0.0.1 --advertise-address 10.77.0.1 --service-cluster-ip-range 10.78.0.0/24 \
  --token-auth-file tokens.csv --service-account-issuer check \
  --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
  &>apiserver.log &
# shellcheck disable=SC2046
trap 'kill -KILL $(jobs -p)' EXIT
trap 'tail -n 20 ./*.log; exit 1' TERM

kubectl=(kubectl --kubeconfig /dev/null --cache-dir cache --server https://127.0.0.1:6443
  --token check --insecure-skip-tls-verify)
until "${kubectl[@]}" get namespace default &>/dev/null; do sleep 0.5; done
"${kubectl[@]}" version
"${kubectl[@]}" apply --validate=strict --warnings-as-errors -k "$manifests"

# The replicas' list has a Service for each pod of the StatefulSet, and nothing else.
get() { "${kubectl[@]}" get "$1" --output "jsonpath={$2}"; }
expected=()
for ((i = 0; i < $(get statefulset/lighthouse .spec.replicas); ++i)); do
  [[ $(get "service/lighthouse-$i" '.spec.selector.statefulset\.kubernetes\.io/pod-name') == "lighthouse-$i" ]]
  expected+=("lighthouse-$i:$(get "service/lighthouse-$i" '.spec.ports[0].port')")
done
list=$(get job/training '.spec.template.spec.containers[0].env[?(@.name=="STAYLINE_LIGHTHOUSE")].value')
[[ ${#expected[@]} -gt 1 && ${list//,/ } == "${expected[*]}" ]]

# The replicas are told how many they are.
told=$(get job/training '.spec.template.spec.containers[0].env[?(@.name=="NUM_REPLICA_GROUPS")].value')
[[ $told == $(get job/training .spec.completions) ]]
