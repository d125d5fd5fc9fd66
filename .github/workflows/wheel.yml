# Builds the manylinux wheel, and tries it on Debian 11. It is kept with the run, and not published.
name: wheel

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: debian:12
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: scripts/package dist wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  check:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.14"]
    container:
      image: debian:12
      # The check mounts a root of its own.
      options: --privileged --init --shm-size 4g
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - run: scripts/wheel-check dist/*.whl
        env:
          PYTHONS: ${{ matrix.python }}
