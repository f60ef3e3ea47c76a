import json
import time

import pytest

from tests.forking import exit_codes, fork
from tests.making import put, wait_until
from tiger_gan.pipeline.storage import lease

ELSEWHERE = json.dumps({"since": 2**62, "host": "node7", "processes": "node7", "pid": 1})


def test_a_silent_claim_from_another_node_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "DEAD_SECONDS", 1)
    with lease.leased(str(put(tmp_path, {lease.NAME: ELSEWHERE}))):
        assert "node7" not in (tmp_path / lease.NAME).read_text()
    assert not list(tmp_path.iterdir())


def test_a_dead_jobs_late_upload_does_not_end_its_successor(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease.os, "_exit", pytest.fail)
    with lease.leased(str(tmp_path)):
        lease.storage.write_json(f"{tmp_path}/{lease.NAME}", {**json.loads(ELSEWHERE), "since": 1})
        wait_until(lambda: "node7" not in (tmp_path / lease.NAME).read_text(), seconds=10)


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
