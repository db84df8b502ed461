"""A long drive with faults through the node: `PYTHONPATH=test python benchmarks/soak.py FRAMES`."""

import sys

from support.soak import run_soak_test

if __name__ == "__main__":
    for name, value in run_soak_test(int(sys.argv[1])).items():
        print(name, value)
