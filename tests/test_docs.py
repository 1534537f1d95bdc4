"""The manual's Python and its `gpu-prep` commands run, page by page, and its links resolve."""

import inspect
import re
import shlex
from pathlib import Path
from typing import Any

import pytest

from gpu_prep import simulate
from testkit import reference
from tests.support.runs import run_command, write_clouds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_clouds(tmp_path / "velodyne", 3)
    (tmp_path / "sweeps").mkdir()
    for name in ("frame.bin", "sweeps/a.pcd.bin"):
        simulate.cloud(5000).tofile(name)
    text, names = page.read_text(), {}
    for language, code in re.findall(r"^```(python|console|toml)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif named := re.match(r"# (\w+\.toml)\n", code):
            Path(named[1]).write_text(code)
        for line, shown in re.findall(r"^\$ gpu-prep (.*)\n((?:[^$].*\n)*)", code, re.M):
            capsys.readouterr()
            differs = shown.startswith("DIFFERENT")
            assert run_command(*shlex.split(line, comments=True)) == int(differs), line
            assert not differs or capsys.readouterr().out == shown
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.format_page(), "run: python -m testkit.reference"


@pytest.mark.parametrize("name", dict(reference.list_public_members()))
def test_a_public_name_is_documented_and_typed(name):
    member = dict(reference.list_public_members())[name]
    assert member.__doc__
    signature = inspect.signature(member)
    types = [signature.return_annotation, *(p.annotation for p in signature.parameters.values())]
    assert Any not in types
    if "Args:" in member.__doc__ and inspect.isfunction(member):
        arguments = member.__doc__.partition("Raises:")[0]
        assert re.findall(r"^ {8}(\w+): ", arguments, re.M) == list(signature.parameters)
