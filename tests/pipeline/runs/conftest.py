import shutil

import pytest


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the finished run, with its MLflow store."""
    return shutil.copytree(trained, tmp_path / "run")
