name: CI
on: [push, pull_request]
permissions:
  contents: read
defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - uses: mamba-org/setup-micromamba@v2 # for llama.cpp and Ollama
      - run: .ci/run
        env: { PIP_EXTRA_INDEX_URL: "https://download.pytorch.org/whl/cpu" }

  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: pip install build && python kernels/wheels.py
      - uses: actions/upload-artifact@v4
        with: { name: wheels, path: dist/*.whl }

  installs:
    needs: wheels
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest, ubuntu-24.04-arm]
        install: [wheel, source]
    runs-on: ${{ matrix.system }}
    env: { PIP_EXTRA_INDEX_URL: "https://download.pytorch.org/whl/cpu" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - if: matrix.install == 'wheel'
        uses: actions/download-artifact@v4
        with: { name: wheels, path: dist }
      - if: matrix.install == 'wheel'
        run: pip install --no-index --no-deps --find-links dist nanotrain && pip install 'nanotrain[test]'
      - if: matrix.install == 'source'
        run: pip install '.[test]'
      - run: python -m pytest @.ci/platform-tests
