from itertools import count

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tiger_gan.pipeline.data.order import Order


def batch(order, step):
    return np.concatenate([order.window(step, s)[0] for s in range(order.batch_size // order.group_size)]).tolist()


@settings(max_examples=40, deadline=None)
@given(
    st.integers(64, 2500),
    st.dictionaries(st.integers(0, 90), st.tuples(st.sampled_from([16, 32, 48, 64]), st.integers(0, 1)), max_size=4),
)
def test_an_epoch_has_each_sample_once_through_changes_of_batch_and_seed(samples, changes):
    order, epochs = Order(samples, 32, 16, 0), [[]]
    for step in count():
        if step in changes:
            order = order.changed(step, *changes[step])
        if samples - len(epochs[-1]) < order.batch_size or (step in changes and not order.rest and epochs[-1]):
            assert samples - len(epochs[-1]) < 64
            if step > 90:
                break
            epochs.append([])
        epochs[-1] += batch(order, step)
    assert all(len(set(epoch)) == len(epoch) and set(epoch) <= set(range(samples)) for epoch in epochs)
    assert len({tuple(epoch[:16]) for epoch in epochs}) == len(epochs)


def test_another_seed_goes_on_with_other_samples_in_reads_as_long():
    order = Order(10_968_539, 512, 8, 0)
    changed = order.changed(5003, 512, 1)
    old, new = ({n for step in range(5003, 5013) for n in batch(one, step)} for one in (order, changed))
    assert len(old & new) < len(old) / 10
    assert np.count_nonzero(np.diff(np.sort(changed.window(5003, 7).ravel())) > 1) <= 16
