"""Each function's first call in a new process: python -m bench.first_calls [--out FILE].

The cold call has an empty compile cache, and the cached one is the next process's.
Both include importing Numba, but not gpu_prep or torch. The calls are the smallest
of `bench.scaling`.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import results, scaling

CHILD_SCRIPT = """
import pickle, sys, time, gpu_prep
call = pickle.load(sys.stdin.buffer)
start = time.perf_counter()
call()
print(time.perf_counter() - start)
"""


def time_first_call(pickled_call: bytes, cache_directory: str) -> float:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    command = [sys.executable, "-c", CHILD_SCRIPT]
    return float(subprocess.check_output(command, input=pickled_call, env=environment))


def main() -> None:
    (names, out), rows = scaling.parse_arguments(__doc__), []
    print(f"{'seconds':28}{'cold':>8}{'cached':>8}")
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            call = pickle.dumps(
                scaling.ROWS[name](scaling.Workload(scaling.SIZES[0], Path(directory)))
            )
            cold, cached = time_first_call(call, directory), time_first_call(call, directory)
        print(f"{name:28}{cold:8.2f}{cached:8.2f}", flush=True)
        rows.append({"case": name, "cold": round(cold, 2), "cached": round(cached, 2)})
    if out:
        results.write(out, rows)


if __name__ == "__main__":
    main()
