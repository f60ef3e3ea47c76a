"""What watches a run from outside costs little, and knows when no job is there."""

import time
from types import SimpleNamespace

import pytest

from tests.making import put
from tiger_gan import TigerError
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import stored_config
from tiger_gan.pipeline.evaluate import watch
from tiger_gan.pipeline.runs.claiming import claimed
from tiger_gan.pipeline.runs.history import History, history_until
from tiger_gan.pipeline.runs.run import LogFollower, Run
from tiger_gan.pipeline.storage import journal, lease
from tiger_gan.pipeline.tracking.following import tracked


def count_writes(monkeypatch):
    sent = []
    monkeypatch.setattr(storage, "write", lambda p, data, real=storage.write: sent.append(len(data)) or real(p, data))
    return sent


def test_a_claim_is_written_again_only_to_answer_another_job(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    sent = count_writes(monkeypatch)
    with lease.leased(str(tmp_path)):
        time.sleep(0.3)
        assert len(sent) == 1 and lease.is_held(str(tmp_path))
        with pytest.raises(TigerError, match="Another job is using"), lease.leased(str(tmp_path)):
            pass
    assert not lease.is_held(str(tmp_path))


def test_metrics_on_s3_cost_the_same_late_as_early_and_outlast_a_kill(bucket, monkeypatch):
    monkeypatch.setattr(journal, "PART_BYTES", 128)
    history, follower, sent, seen = History(Run(bucket), None), LogFollower(Run(bucket)), count_writes(monkeypatch), []
    for step in range(1, 41):
        history.append({"step": 1000 + step, "loss/d": 0.125})
        if step % 10 == 0:
            seen += follower.new_records()
            known = history.seal(step)
    assert [record["step"] for record in seen] == list(range(1001, 1041))
    assert sum(sent[len(sent) // 2 :]) < 1.2 * sum(sent[: len(sent) // 2])
    checkpoint = SimpleNamespace(step=40, record={"history": known})
    assert history_until(Run(bucket), checkpoint) == history.journal.data
    storage.write(f"{bucket}/metrics.jsonl.parts/00000003", b"an early upload that landed late")
    assert history_until(Run(bucket), checkpoint) == history.journal.data


def test_a_watcher_ends_after_ctrl_c_and_says_why_it_waits_after_a_stop(run, monkeypatch):
    put(run, {f"scores/1/0000000{step}.json": '{"scores": {"fid": 1}}' for step in (0, 3, 6)})
    run, scorer, said = Run(str(run)), SimpleNamespace(protocol={}, lighter=lambda: scorer), []
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: 1 / 0))
    monkeypatch.setattr(watch.log, "info", lambda text, *_: said.append(text))
    with pytest.raises(KeyboardInterrupt), claimed(run, stored_config(run.config_path), {}, {}, tracked):
        raise KeyboardInterrupt
    assert list(watch.watch(scorer, run, 99)) == []
    run.update(reason="Stopped as asked.")
    with pytest.raises(ZeroDivisionError):
        next(watch.watch(scorer, run, 99))
    assert "Waiting for it to be resumed" in said[-1]
