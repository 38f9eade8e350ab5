name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  # On Linux the default torch is a CUDA build, which would take most of the disk and the cache.
  UV_TORCH_BACKEND: cpu
  # A cached llama.cpp must run on the next runner's processor too. The tests hold it to its own
  # CPU kernels, and a macOS runner's virtual GPU lacks parts of Metal.
  CMAKE_ARGS: -DGGML_NATIVE=OFF -DGGML_METAL=OFF -DGGML_BLAS=OFF
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        id: python
        with:
          python-version-file: .python-version
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/finecut-peers
            ~/.cache/huggingface
          # The cached environment links to one exact Python.
          key: peers-${{ matrix.os }}-${{ steps.python.outputs.python-version }}-${{ hashFiles('.ci/peers', '.github/workflows/ci.yml') }}
      - run: bash .ci/run
