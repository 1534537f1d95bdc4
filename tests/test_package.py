"""The package as users install and import it."""

import ast
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding
import pytest
import torch

import gpu_prep as gp
from gpu_prep.core import internals

ROOT = Path(__file__).parents[1]
IGNORE_CACHES = shutil.ignore_patterns("__pycache__")
VOXELIZE = """
import numpy as np, gpu_prep as gp
points, config = np.ones((3, 5), "f4"), gp.load_config("centerpoint-nuscenes")
assert gp.voxelize(points, config).num_points.tolist() == [3]
"""


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_installs_from_a_wheel_an_sdist_and_a_git_url(tmp_path):
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    sources = [*tmp_path.glob("*.whl"), *tmp_path.glob("*.tar.gz")]
    sources += [f"git+{ROOT.as_uri()}"] * (ROOT / ".git").exists()
    assert len(sources) >= 2
    unlinked = tmp_path / "unlinked"  # as Git checks it out without symbolic links
    for name in ("gpu_prep", "configs", "triton_kernels"):
        shutil.copytree(ROOT / name, unlinked / name, symlinks=True, ignore=IGNORE_CACHES)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, unlinked)
    for name in ("configs", "triton_kernels"):
        (unlinked / "gpu_prep" / name).unlink()
        (unlinked / "gpu_prep" / name).write_text(f"../{name}")
    sources.append(unlinked)
    for number, source in enumerate(sources):
        target = tmp_path / f"site{number}"
        options = "--no-deps", "--no-build-isolation", "--no-index", "--target", target
        run_python("-m", "pip", "install", *options, source)
        assert {p.name for p in target.iterdir() if "-info" not in p.name} == {"bin", "gpu_prep"}
        for needed in ("py.typed", "triton_kernels/chunks.py", "cpu/jit.py"):
            assert (target / "gpu_prep" / needed).is_file()
        code = "import gpu_prep as gp; print(gp.__file__, len(gp.presets()))"
        code += VOXELIZE if number == 0 else ""
        actual = run_python("-c", code, cwd=tmp_path, PYTHONPATH=str(target)).split()
        assert actual == [str(target / "gpu_prep/__init__.py"), "14"]


def test_the_cpu_needs_no_torch_triton_cupy_or_compiler():
    hide = "import sys; sys.modules.update(triton=None, cupy=None)"
    ask = """
assert "torch" not in sys.modules
try:
    gp.voxelize(points, config, backend="triton")
except ValueError as error:
    print(error)
"""
    assert "pip install triton" in run_python(
        "-c", hide + VOXELIZE + ask, PATH="", CC="/nonexistent"
    )


def test_importing_touches_neither_cuda_nor_triton():
    code = """
import sys, gpu_prep as gp
assert not {"torch", "triton", "numba"} & set(sys.modules)
gp.nn, gp.compat, gp.PreparedDataset
print("triton" in sys.modules, sys.modules["torch"].cuda.is_initialized())
"""
    assert run_python("-c", code).split() == ["False", "False"]


def test_a_second_process_compiles_nothing(tmp_path):
    options = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (run_python("-c", VOXELIZE, **options) for _ in range(2))
    assert first.count("data saved") == second.count("data loaded") > 0
    assert "saved" not in second


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="picks an x86 processor")
@pytest.mark.parametrize("features", ["", "+avx,+avx2"])
def test_an_older_processor_gives_the_same_bytes(tmp_path, features):
    if features and not llvmlite.binding.get_host_cpu_features().get("avx2"):
        pytest.skip("needs AVX2")
    code = """
import hashlib, gpu_prep as gp
from testkit import workloads as w
plan = w.build_plan(w.load_calibration(), w.load_view(False))
results = [plan.to_bytes()]
for dtype in ("float16", "bfloat16"):
    depth, context = w.make_pool_inputs(plan, dtype)
    context.view("u2").flat[:] = [i * 17 % 65536 for i in range(context.size)]
    results += [gp.bev_pool(depth, context, plan).tobytes()]
for preset in ("second-kitti", "pointpillars-kitti"):
    out = gp.voxelize(w.load_cloud(preset), gp.load_config(preset, max_voxels=3000))
    results += [array.tobytes() for array in out.arrays().values()]
results += [gp.pillar_scatter(out.features[:, 0], out.coordinates, out.count, 496, 432).tobytes()]
print(hashlib.sha256(b"".join(results)).hexdigest())
"""
    old = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    assert run_python("-c", code, cwd=ROOT, **old) == run_python("-c", code, cwd=ROOT)


PRIVATE_NAMES = [
    entry[:2] for entry in internals.PRIVATE_APIS.values()
] + internals.PRIVATE_ATTRIBUTES


@pytest.mark.parametrize(("module", "path"), PRIVATE_NAMES)
def test_each_private_name_is_still_there(module, path):
    library = pytest.importorskip(module.partition(".")[0])
    if "_cuda_" in path and not library.version.cuda:
        pytest.skip("needs a CUDA build of torch")
    assert internals.import_attribute(module, path) is not None


def find_private_names(sources):
    """Private attributes and imports that the sources use but do not define."""
    used, defined = set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}"
                used.update(["_" + path] if "numba.core" in path else path.split("."))
    return {name for name in used - defined if re.match(r"_[a-zA-Z]", name)}


def test_no_other_private_name_is_used():
    paths = [path for top in ("gpu_prep", "triton_kernels") for path in (ROOT / top).rglob("*.py")]
    listed = {part for _, path in PRIVATE_NAMES for part in path.split(".")}
    listed |= set(internals.MODULE_HOOKS) & set(vars(torch.nn.Linear(1, 1)))
    standard_library = {"_asdict", "_fields", "_make", "_replace", "_ActionsContainer"}
    actual = find_private_names(path.read_text() for path in paths if "plugins" not in path.parts)
    assert actual - listed - standard_library == set()
    planted = "import torch._dynamo\nself.library._final_module = self._own = 1"
    assert find_private_names([planted]) == {"_dynamo", "_final_module"}


@pytest.mark.parametrize("package", [gp, gp.nn, gp.compat], ids=lambda package: package.__name__)
def test_public_classes_pickle_by_a_public_name(package):
    classes = [c for c in (getattr(package, n) for n in package.__all__) if isinstance(c, type)]
    public = {"gpu_prep", "gpu_prep.nn", "gpu_prep.compat", "gpu_prep.dataset"}
    assert {c.__module__ for c in classes} <= public
    assert pickle.loads(pickle.dumps(classes)) == classes


def test_default_collate_joins_voxels_without_nn():
    code = """
batch = torch.utils.data.default_collate([gp.voxelize(points, config)] * 2)
print(batch.count.tolist(), "gpu_prep.nn" in sys.modules)
"""
    assert run_python("-c", "import sys, torch" + VOXELIZE + code) == "[1, 1] False\n"
