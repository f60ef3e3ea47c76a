"""Comparisons that cannot pass on nothing."""

from tiger_gan.pipeline.runs.run import find_checkpoint


def assert_near(found, expected, tolerance, name=""):
    """Relative to the expected tensor's own norm, however small that is."""
    assert found.shape == expected.shape, name
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    assert expected.norm() > 0, f"{name} is all zeros"
    assert (found - expected).norm() / expected.norm() <= tolerance, name


def assert_all_near(found, expected, tolerance):
    assert expected
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_all_near(found[name], value, tolerance)
        elif value.any():
            assert_near(found[name], value, tolerance, name)
        else:  # a last bias has no gradient while all the hinges are active: their slopes cancel
            assert "score.bias" in name
            assert found[name].abs().max() <= tolerance


def checksums(model):
    """Equal only if the weights, the EMA and Adam's state are, bit for bit."""
    checkpoint = find_checkpoint(str(model))
    return checkpoint.step, checkpoint.record["sha256"]
