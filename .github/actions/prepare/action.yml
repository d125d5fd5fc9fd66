name: Prepare
description: Lets git use the checkout inside the container, and restores the compiler's cache.
runs:
  using: composite
  steps:
    - shell: bash
      run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/ccache
          ~/.cache/stayline/tidy
        key: ${{ github.workflow }}-${{ github.sha }}
        restore-keys: ${{ github.workflow }}-
