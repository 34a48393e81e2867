name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install build twine && python -m build && python -m twine check --strict dist/*
      - name: The tag names this version, and the changelog has it
        run: test -f "dist/heedful-${GITHUB_REF_NAME#v}.tar.gz" && grep -qx "## ${GITHUB_REF_NAME#v}" CHANGELOG.md
      - run: for source in dist/* git; do python .ci/try_install.py hf --source "$source"; done
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
