import json
import time

import pytest

from tests.forking import exit_codes, fork
from tests.making import put, wait_until
from tiger_gan.pipeline import lease

ELSEWHERE = json.dumps({"token": "theirs", "host": "node7", "processes": "node7", "pid": 1})


def test_a_silent_claim_from_another_node_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "DEAD_SECONDS", 1)
    with lease.leased(str(put(tmp_path, {lease.NAME: ELSEWHERE}))):
        assert "theirs" not in (tmp_path / lease.NAME).read_text()
    assert not list(tmp_path.iterdir())


def hold(folder):
    with lease.leased(folder):
        time.sleep(60)


def test_a_job_that_has_lost_its_claim_ends(tmp_path):
    process = fork(hold, str(tmp_path), log=tmp_path / "log")
    wait_until((tmp_path / lease.NAME).exists)
    put(tmp_path, {lease.NAME: ELSEWHERE})
    assert exit_codes([process], 30) == [1]
    assert "Another job has taken" in (tmp_path / "log").read_text()


def test_a_live_claim_on_s3_is_refused(bucket):
    with lease.leased(bucket), pytest.raises(lease.TigerError, match="Another job is using"), lease.leased(bucket):
        pass
