"""`git apply` takes the manual's diffs. `python -m bench.frameworks` runs them."""

import re
import shutil

import pytest

from bench.frameworks import recipes

pytestmark = pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")


def write_preimages(diff, root):
    """Write each file with the lines that its hunks expect, at their line numbers."""
    paths = []
    for name, hunks in re.findall(r"^\+\+\+ b/(.*)\n((?:(?!--- ).*\n)*)", diff, re.M):
        lines = []
        for start, body in re.findall(r"^@@ -(\d+).*\n((?:(?!@@ ).*\n)*)", hunks, re.M):
            lines += ["# omitted"] * (int(start) - 1 - len(lines))
            lines += [line[1:] for line in body.splitlines() if not line.startswith("+")]
        paths.append(root / name)
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_text("\n".join(lines) + "\n")
    return paths


@pytest.mark.parametrize("change", ["smallest", "fastest"])
@pytest.mark.parametrize("section", ["MIT BEVFusion", "BEVDet"])
def test_git_applies_each_diff(tmp_path, section, change):
    diffs = recipes.read_diffs(section, change)
    assert len(diffs) == 1 + ((section, change) == ("MIT BEVFusion", "fastest"))
    paths = write_preimages(diffs[-1], tmp_path)
    recipes.apply_diff(diffs[-1], tmp_path)
    assert paths and all("gpu_prep" in path.read_text() for path in paths)


def test_a_diff_for_other_code_is_refused(tmp_path):
    (diff,) = recipes.read_diffs("BEVDet", "smallest")
    (path,) = write_preimages(diff, tmp_path)
    path.write_text("pass\n")
    with pytest.raises(ValueError, match="does not apply"):
        recipes.apply_diff(diff, tmp_path)
    assert path.read_text() == "pass\n"
