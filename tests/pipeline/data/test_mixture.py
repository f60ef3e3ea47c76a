import json
import shutil
from collections import Counter

import pytest
import torch

from tests.checks import checksums
from tests.making import SHORT, evaluate, image_folder, refusal, shard, tiger
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import batches
from tiger_gan.pipeline.data.mixture import Mix, Mixture


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    return shard(image_folder(root / "in", 7, first=100), root / "out")


@pytest.mark.parametrize(("weights", "share"), [(None, 7 / 47), ((3, 1), 0.25), ((1, 9), 0.9), ((50, 1), 1 / 51)])
def test_each_dataset_gets_its_share_and_its_samples_come_equally_often(shards, small, weights, share):
    mixture = Mixture(Mix((str(shards), str(small)), weights))
    counts = Counter(sample.source for sample in mixture.read(range(mixture.samples)).values())
    large, few = ([n for name, n in counts.items() if name.startswith("train/") == side] for side in (True, False))
    assert (len(large), len(few), mixture.distinct) == (40, 7, 47)
    assert len(set(large)) == len(set(few)) == 1
    assert sum(few) / mixture.samples == pytest.approx(share, rel=0.01)


def test_two_ranks_that_resume_get_the_batch_of_one(shards, small):
    mixture, config = Mixture(Mix((str(shards), str(small)), (1, 1))), load_config("tiny")
    whole = batches(mixture, config, 0)
    third = [next(whole) for _ in range(3)][-1]
    halves = [next(batches(mixture, config, 2, rank, 2)).images for rank in range(2)]
    assert torch.equal(torch.cat(halves), third.images)


def test_a_mixed_run_trains_on_both_and_resumes_exactly_on_the_same_mix_alone(shards, small, tmp_path):
    command = ("train", *SHORT, "--data", shards, "--data", small, "--run")
    tiger(*command, tmp_path / "whole", "--train.steps", 2, "--data_weights", "3,1")
    tiger(*command, tmp_path / "first", "--train.steps", 1, "--data_weights", "3,1")
    tiger("branch", tmp_path / "first", tmp_path / "run")
    tiger("train", "--run", tmp_path / "run", "--train.steps", 2)
    assert checksums(tmp_path / "run") == checksums(tmp_path / "whole")
    assert json.loads((tmp_path / "run/checkpoints/00000002/checkpoint.json").read_text())["data"]["samples"] == 47
    assert "another dataset" in refusal(*command, tmp_path / "run", "--data_weights", "1,1")
    assert "2 positive numbers" in refusal(*command, tmp_path / "new", "--data_weights", "1")
    assert "same samples" in refusal(*command, tmp_path / "new", "--data", shards)


def test_a_second_source_is_refused_and_not_dropped(tmp_path):
    assert "given twice" in refusal("pretrain", *SHORT, "--source", "a", "--source", "b", "--run", tmp_path)
    assert "given twice" in refusal("eval", "model", "--data", "a", "--data", "b")


def test_a_score_against_training_images_says_so(trained, images, shards, tmp_path, capsys):
    run, flags = shutil.copytree(trained, tmp_path / "run"), ("--metrics", "fd_dinov2", "--samples", 4)
    assert evaluate(run, "--data", images, "--split", "all", *flags)["overlap"] == 40
    assert "40 of the 50 reference images are in the training data" in capsys.readouterr().err
    assert evaluate(run, "--data", shards, *flags)["overlap"] == 40
    assert "overlap" not in evaluate(run, "--data", images, *flags)
