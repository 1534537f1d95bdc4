"""Every case that runs on both the CPU and a GPU, the most important first."""

import functools
import itertools

from bench.implementations import Target
from gpu_prep.tools.timing.measure import Case
from testkit.discovery import import_matching


def collect_cases(target: Target) -> dict[str, functools.partial[Case]]:
    """Whole jobs, and then the ops' cases in turns, so that a short run reaches every op."""
    modules = import_matching("bench/*_cases.py") + import_matching("bench/*_jobs.py")
    modules = [module for module in modules if module.__name__ != "bench.pipeline_cases"]
    jobs = (module.list_jobs(target) for module in modules if hasattr(module, "list_jobs"))
    ops = (module.list_cases(target) for module in modules if hasattr(module, "list_cases"))
    return dict(filter(None, itertools.chain(*jobs, *itertools.zip_longest(*ops))))
