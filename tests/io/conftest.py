import numpy as np
import pytest

import gpu_prep as gp


@pytest.fixture
def read(tmp_path):
    """Save bytes, an array, or columns by name, and read the file back."""

    def read(name, content, *columns, **options):
        path = tmp_path / name
        if isinstance(content, dict):
            np.savez(path, **content)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        elif name.endswith(".npy"):
            np.save(path, content)
        elif name.endswith(".xyz"):
            np.savetxt(path, content)
        else:
            content.tofile(path)
        return gp.read_points(path, *columns, **options)

    return read
