name: Weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  everything:
    strategy:
      fail-fast: false
      matrix:
        command:
          - make test ARGS=--every-case
          - make test VENV=.venv/newest TORCH=torch
          - make test-versions test-processors
          - .venv/bin/python tests/helpers/census.py && git diff --exit-code
          - .venv/bin/python tests/helpers/fuzz.py $((GITHUB_RUN_NUMBER * 10000)) 10000 cpu jax-cpu
          - .venv/bin/python tests/helpers/fuzz.py $((GITHUB_RUN_NUMBER * -10000)) 10000
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/dev.installed
      - run: ${{ matrix.command }}
