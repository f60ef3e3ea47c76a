import pytest

from tiger_gan.pipeline.distributed import cluster


@pytest.fixture
def no_ray(monkeypatch):
    """Shards in this process, for tests of what is read and not of how the work is shared out."""
    monkeypatch.setattr(cluster, "TaskPool", lambda jobs, real=cluster.TaskPool, **_: real(jobs, small=True, most=1))
