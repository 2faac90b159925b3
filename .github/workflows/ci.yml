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
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # .ci/run keeps the torch that it finds in .venv. PyPI's would bring several GB of CUDA libraries.
      - name: Install the CPU build of the torch that .ci/run pins
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --quiet --index-url https://download.pytorch.org/whl/cpu \
            "$(grep -m 1 -oE 'torch==[0-9.]+' .ci/run)"
      - run: .ci/run
