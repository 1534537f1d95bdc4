"""Ctrl-C, fork, the end of the main thread, a damaged compile cache, and flushed subnormals."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

from gpu_prep.core.threads import limit_threads, run_tasks
from tests.support.backends import assert_same
from tests.support.clouds import make_unit_grid
from tests.support.views import make_plan_from_cells
from tests.test_package import run_python

START = """
import os, signal, sys, threading, time
import numpy as np, gpu_prep as gp
gp.set_num_threads(2)
def call():
    clouds = [np.ones((30_000, 5), "f4")] * 2
    print(gp.voxelize(clouds, gp.load_config("centerpoint-nuscenes")).count, flush=True)
def wait_until_loading():
    while "numba" not in sys.modules:
        time.sleep(0.001)
"""


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_no_thread_works_on_after_a_call_has_raised(error):
    working, started = set(), threading.Barrier(2)

    def task(index):
        working.add(index)
        if index < 2:
            started.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.05)
        elif error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        working.remove(index)
        if error is ValueError and threading.current_thread() is threading.main_thread():
            raise error

    with limit_threads(2), pytest.raises(error):
        run_tasks(task, 3)
    assert not working


def test_ctrl_c_in_the_first_call():
    code = """
threading.Thread(target=lambda: (wait_until_loading(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    call()
except KeyboardInterrupt:
    print("stopped")
call()
"""
    assert run_python("-c", START + code) == "stopped\n[1 1]\n"


def test_fork_during_another_threads_first_call():
    code = """
threading.Thread(target=call).start()
wait_until_loading()
if not os.fork():
    signal.alarm(60)
    call()
    os._exit(0)
os.wait()
"""
    assert run_python("-u", "-c", START + code).count("[1 1]") == 2


def test_a_thread_that_outlives_the_main_one():
    code = "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()"
    assert run_python("-c", START + code) == "[1 1]\n"


def test_a_damaged_or_full_cache_compiles_again(tmp_path):
    code = "import numpy as np, gpu_prep as gp\n"
    code += "print(gp.merge_sweeps([np.full((1, 3), 2.0)], [np.eye(4)], [0]))"
    options = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    assert "[[2. 2. 2. 0.]]" in run_python("-Bc", full + code, **options)
    assert "data saved" in run_python("-c", code, **options)
    for suffix in ("nbi", "nbc"):
        (path,) = tmp_path.rglob(f"*.{suffix}")
        os.truncate(path, 40)
        assert "data saved" in run_python("-c", code, **options)
    assert "data loaded" in run_python("-c", code, **options)


def test_flushed_subnormals_change_no_bytes(backend):
    if backend.device != "cpu":
        pytest.skip("the mode belongs to the host's processor")
    cloud = np.full((11_000 if backend.name == "cpu" else 9, 4), 1e-40)
    cloud[0, 0] = -1e-40
    plan = make_plan_from_cells({0: [0]}, (1, 1, 1, 1, 1, 1, 1))
    tiny = np.full((1, 1, 1, 1), 1e-20, np.float32)

    def results():
        with limit_threads(2):
            out = backend.voxelize([cloud] * 2, make_unit_grid(encoding="mean"))
        return out, backend.bev_pool(tiny, tiny, plan)

    expected = results()
    torch.set_flush_denormal(True)
    try:
        found, still_flushing = results(), torch.tensor(1e-40).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing and expected[1].item() > 0 and expected[0].dropped[0, 1] == 1
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)
