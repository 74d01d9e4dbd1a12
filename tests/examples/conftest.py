import pytest

from tests.examples import tiny_model


@pytest.fixture
def folder(tmp_path):
    return tiny_model.write(tmp_path)
