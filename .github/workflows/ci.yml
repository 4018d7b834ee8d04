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
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # PyPI's torch brings several gigabytes of CUDA libraries, and a runner has no room for a second copy.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: A browser for the dashboard's tests, which would otherwise skip
        run: command -v chromium || command -v google-chrome || sudo snap install chromium
      - run: .ci/run
      - name: Tests in network namespaces, which need root
        run: |
          sudo apt-get update && sudo apt-get install --yes iproute2 nftables
          sudo .venv/bin/pytest -m internet
