name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-oldest, make test-install]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # `make test-install` clones the checkout.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints*.txt
      - name: Make room for torch, whose default build for Linux brings CUDA
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ${{ matrix.command }}
