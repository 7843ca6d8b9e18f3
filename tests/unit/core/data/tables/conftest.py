import pytest

from tables import as_text


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        content = as_text(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save
