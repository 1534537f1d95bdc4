import pytest

from tests.tools.devices import Harness


@pytest.fixture
def harness(tmp_path, capsys):
    return Harness(tmp_path, capsys)
