import pytest

from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.runs.advice import advice
from tiger_gan.pipeline.runs.run import Run
from tiger_gan.pipeline.runs.scores import Series

HEALTHY = {"step": 2000, "speed/pictures_per_second": 512, "speed/data_wait": 0.01}
HEALTHY |= {"clip/real": 0.4, "clip/fake": -0.5, "clip/mismatched": -0.2}


def said(distances, status="RUNNING", diversity=0.5, **changes):
    scores = [{"clip_score": -i, "fid": value, "diversity": 0.5} for i, value in enumerate(distances)]
    scores[-1]["diversity"] = diversity
    series = Series(1, {100 * i: {"scores": score} for i, score in enumerate(scores)})
    return " ".join(advice(Run("/my run"), load_config("cc12m"), status, [HEALTHY | changes] * 20, series))


def test_a_healthy_run_is_told_its_best_checkpoint_and_to_go_on():
    text = said([90, 50, 40])
    assert all(part in text for part in ("178.0 hours", "step 200, with fid 40", "export '/my run'", "Keep it running"))
    assert not any(word in text for word in ("unlikely", "waiting", "ignores", "Diversity"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (said([90, 40, 41, 42, 43]), "None of the 3 scored since then is better"),
        (said([90, 40], "FINISHED"), "Raise train.steps"),
        (said([90, 50, 40], diversity=0.2), "fallen from 0.5 to 0.2"),
        (said([90], **{"speed/data_wait": 0.3}), "30% of the time"),
        (said([90], **{"clip/mismatched": 0.39}), "clip head ignores the captions"),
    ],
    ids=range(5),
)
def test_trouble_is_named(text, expected):
    assert expected in text
