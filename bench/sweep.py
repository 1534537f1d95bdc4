"""Time each alternative of each constant in `triton_kernels/tuning.py`, one at a time.

python -m bench.sweep --out FILE. It has the options and the time limit of bench.gpu.
"""

import dataclasses
import functools
import sys
from collections.abc import Iterator

from bench import gpu
from gpu_prep.tools.timing import measure

# The case that shows a constant's effect, by the start of the constant's name.
CASES = {
    "group": "horizon-centerpoint, 300,000 points",
    "voxelize_emit": "preset sima-pointpillars, scan",
    "voxelize": "horizon-centerpoint, 300,000 points",
    "layer": "job: inference, points to canvas, centerpoint-nuscenes",
    "plan": "plan, format 1",
    "reduce": "dynamic voxels and max of 64 channels",
    "scatter": "scatter float16, nchw",
    "pool_backward": "pool with gradients, bfloat16",
    "pool": "pool float32, format 1",
}


def list_items(rehearsal: bool, repeats: int) -> Iterator[gpu.Item]:
    from bench import suites
    from bench.implementations import Target
    from gpu_prep.triton_kernels import replay
    from gpu_prep.triton_kernels.tuning import TUNING

    target = Target("cpu" if rehearsal else "cuda", "triton", full_size=not rehearsal)
    builders = suites.collect_cases(target)

    def attempt(knob: str, value: int, case_name: str) -> list[measure.Row]:
        default = getattr(TUNING, knob)
        setattr(TUNING, knob, value)
        replay.clear_recordings()
        try:
            case = builders[case_name]()
            replayed = [c for c in case.contenders if c.name == "gpu graph replay"]
            case = measure.Case(
                f"{knob} = {value}", replayed or case.contenders[:1], case.bytes_moved
            )
            return measure.measure(case, 0, 1) if rehearsal else measure.measure(case, 0.2)
        finally:
            setattr(TUNING, knob, default)

    for knob in dataclasses.fields(TUNING):
        case_name = next(name for start, name in CASES.items() if knob.name.startswith(start))
        for value in (getattr(TUNING, knob.name), *knob.metadata["alternatives"]):
            yield f"{knob.name} = {value}", functools.partial(attempt, knob.name, value, case_name)


if __name__ == "__main__":
    sys.exit(gpu.main(list_items, __doc__))
