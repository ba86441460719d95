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
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # Debian, because Ubuntu has Chromium only as a snap.
    container:
      image: python:3.11-bookworm
      # The sanitizers turn address randomisation off, and Chromium needs shared memory.
      options: --security-opt seccomp=unconfined --shm-size 2g
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # It fetches the other Pythons, and that for Windows.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: .ci/run
        env:
          # PyTorch's index of CPU builds. Without it pip takes a CUDA build of several GB.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  # The tests that need only NumPy, on the real systems.
  systems:
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15, macos-15-intel]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --verbose . pytest pytest-xdist hypothesis
      - run: python tests/shipping/main_job.py
      - run: python -m pytest --without-peers --numprocesses=2 -m "not (slow or foreign or cuda)"
      - run: restride bench --quick
      - name: The formats that need other libraries
        if: runner.os == 'Windows' && matrix.python == '3.11'
        run: |
          python -m pip install zarr h5py tifffile imagecodecs nibabel netCDF4 safetensors gguf \
            tensorstore pandas pyarrow xarray scipy pillow
          python -m pytest --without-peers --numprocesses=2 -m "not (slow or foreign or cuda)" \
            tests/files tests/cli/test_convert_*.py tests/interop/test_tables.py
