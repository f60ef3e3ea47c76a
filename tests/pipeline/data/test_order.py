import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tiger_gan.pipeline.data.order import Order

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def batch(order, step):
    return np.concatenate([order.window(step, s)[0] for s in range(order.batch_size // order.group_size)])


def epoch(order, number):
    """(steps, streams, group), window by window as the loader goes."""
    step, windows = number * order.epoch_steps, []
    while step < (number + 1) * order.epoch_steps:
        windows.append(np.stack([order.window(step, s) for s in range(order.batch_size // order.group_size)], 1))
        step += len(windows[-1])
    return np.concatenate(windows)


@quick
@given(st.integers(0, 20_000), st.integers(1, 6), st.integers(2, 9), st.integers(0, 3), st.integers(0, 99))
def test_an_epoch_has_every_sample_once_less_the_remainder(extra, groups, group_size, number, seed):
    batch_size = groups * group_size
    samples = batch_size + extra
    seen = epoch(Order(samples, batch_size, group_size, seed), number).ravel()
    assert len(set(seen)) == len(seen) == samples - samples % batch_size
    assert 0 <= seen.min() <= seen.max() < samples


@quick
@given(st.integers(16, 3000), st.integers(0, 10_000))
def test_seeking_to_a_step_gives_what_running_to_it_gives(samples, step):
    order = Order(samples, 16, 4, 0)
    number, within = divmod(step, order.epoch_steps)
    assert np.array_equal(batch(Order(samples, 16, 4, 0), step), epoch(order, number)[within].ravel())


@quick
@given(st.integers(1, 15))
def test_data_smaller_than_a_batch_wraps_evenly(samples):
    seen = np.concatenate([batch(Order(samples, 16, 8, 0), step) for step in range(samples)])
    assert np.bincount(seen).tolist() == [16] * samples


def test_epochs_and_seeds_differ_and_the_remainder_moves():
    order = Order(100, 16, 8, 0)
    epochs = [epoch(order, number).ravel() for number in range(4)]
    assert len({tuple(seen) for seen in [*epochs, epoch(Order(100, 16, 8, 1), 0).ravel()]}) == 5
    assert set(np.concatenate(epochs)) == set(range(100))


def test_a_window_of_cc12m_is_a_few_long_reads():
    order = Order(10_968_539, 512, 8, 0)
    window = np.sort(order.window(order.epoch_steps * 29, 63).ravel())
    assert len(window) == 128
    assert (np.diff(window) > 1).sum() < 9


def test_the_order_is_the_released_one():
    """A checkpoint's step is its whole data state, so this must not drift, with numpy or with us."""
    assert Order(100_000, 16, 8, 0).window(7000, 1)[0].tolist() == [
        47325,
        59733,
        38164,
        71203,
        38165,
        59735,
        46104,
        53480,
    ]
