# Two legs that each want the machine's GPUs, so they take turns. Each one leaks a process that holds GPU memory, and
# the next still finds the GPU clean. With no NVIDIA GPU the same tests run on the CPU.
name: Example

on: [push, workflow_dispatch]

defaults:
  run:
    working-directory: examples/gpu

jobs:
  saxpy:
    runs-on: self-hosted
    timeout-minutes: 10
    strategy:
      matrix:
        size: [1000, 4000000]
    steps:
      - uses: actions/checkout@v4

      - name: Look at the GPU
        run: python3 device.py report | tee gpu.json

      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"

      - run: pip install --quiet pytest

      - name: Test
        env:
          SIZE: ${{ matrix.size }}
        run: pytest --junitxml=report.xml test_saxpy.py

      - name: Leak a process that holds 1 GiB
        run: |
          setsid python3 device.py hold >held 2>&1 &
          until [ -s held ]; do sleep 0.1; done
          python3 device.py report | tee leaked.json

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.size }}
          path: |
            examples/gpu/*.json
            examples/gpu/report.xml
