"""Run one of OpenPCDet's scripts on a machine without a GPU."""

import runpy
import sys

from bench.frameworks.openpcdet import checkout

if __name__ == "__main__":
    checkout.redirect_cuda_calls()
    sys.argv, sys.path[0] = sys.argv[1:], "."
    runpy.run_path(sys.argv[0], run_name="__main__")
