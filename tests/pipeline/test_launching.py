import os

import torch

from tiger_gan.pipeline import launching


def test_a_replayed_function_sees_each_calls_own_arguments_and_keeps_earlier_results(monkeypatch):
    def capture(function, inputs):
        """As a CUDA graph does: the same places are read and written at every replay."""
        captured.append(out := {"sum": torch.empty_like(inputs[0])})
        return lambda: out["sum"].copy_(function(*inputs)["sum"]), out

    captured = []
    monkeypatch.setattr(launching, "capture", capture)
    add = launching.Replayed(lambda a, b: {"sum": a + b})
    results = [add(torch.full([1 + n % 2], n), torch.tensor(1)) for n in range(12)]
    assert [result["sum"].tolist() for result in results] == [[n + 1] * (1 + n % 2) for n in range(12)]
    assert len(captured) == 2


def test_compiled_code_is_kept_in_the_users_cache_unless_they_name_a_place(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache_dir()
    launching.keep_compiled(3)
    assert cache_dir() == f"{os.environ['TIGER_CACHE']}/compiled/3"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    launching.keep_compiled(3)
    assert cache_dir() == str(tmp_path)
