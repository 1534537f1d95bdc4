"""Every test of an op runs on both backends: Triton on CUDA if there is one, else interpreted."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import importlib.util
import signal
import threading

import hypothesis
import pytest

from testkit import data
from tests.support.backends import Backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # Shrinking a failure of interpreted kernels would take hours.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    max_examples=int(os.environ.get("GPU_PREP_EXAMPLES", "20")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("triton") and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")


@pytest.fixture
def triton_backend():
    """Interpreted launches run under the sanitizer."""
    if torch.cuda.is_available():
        yield Backend("triton", "cuda")
    else:
        from tests.support.sanitizer import sanitize_launches

        with sanitize_launches():
            yield Backend("triton", "cpu")


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def backend(request):
    if request.param == "cpu":
        return Backend("cpu", "cpu")
    return request.getfixturevalue("triton_backend")


@pytest.fixture
def real_data():
    if data.get_data_directory() is None:
        pytest.skip("GPU_PREP_DATA is not set")
    return data.get_data_directory()


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell's background job ignores it, and so would the processes that a test starts."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that the other worker is not left idle at the end."""
    items.sort(key=lambda item: item.name != "test_no_atomics_approximations_or_spills")
