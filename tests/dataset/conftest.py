import pytest

from tests.support.runs import write_clouds


@pytest.fixture
def clouds(tmp_path):
    return write_clouds(tmp_path / "in", 70)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
