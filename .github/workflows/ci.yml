name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian has Chromium as an ordinary package, and .ci/run installs it as root.
    container: python:3.11-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Let git read the checkout, whose commit the seals name
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Install torch's CPU build in place of its several GB of CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --constraint requirements.txt --index-url https://download.pytorch.org/whl/cpu torch
      - run: .ci/run
