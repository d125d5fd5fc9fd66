# The checks that are too long for each change: sanitizers, fuzzing, and longer runs with faults.
name: long

on:
  schedule:
    - cron: "17 3 * * 6"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  long:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    container:
      image: debian:12
      # The tests make network namespaces, and kill processes that something has to reap.
      options: --privileged --init --shm-size 4g
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: scripts/test-long
