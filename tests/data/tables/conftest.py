import pytest


@pytest.fixture
def saved(tmp_path):
    """Write text or bytes to a file, and give its path."""

    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save
