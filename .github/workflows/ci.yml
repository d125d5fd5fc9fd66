# All that a change has to pass. The steps are in .ci/run, which does the same on your own machine.
name: ci

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: debian:12
      # The tests make network namespaces, and kill processes that something has to reap.
      options: --privileged --init --shm-size 4g
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: .ci/run
