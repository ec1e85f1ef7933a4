"""Loading text as if it were a file."""

import pytest

from fusedmlp.data.loading import load_data


@pytest.fixture
def load(tmp_path):
    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_data(path, **options)

    return read
