import itertools

import pytest

from tf_actor.protocol.steps import BANDS, LAYER_STEPS, band_rows, stretches


def test_stretches_hold_exactly_the_steps_asked_for():
    for first, end in itertools.combinations(range(3 * LAYER_STEPS + 1), 2):
        found = [
            half // 2 * LAYER_STEPS + step
            for halves, bands in stretches(range(first, end))
            for half in halves
            for step in ([BANDS] if half % 2 else bands)
        ]
        assert found == list(range(first, end))


@pytest.mark.parametrize("count", [1, 32, 33, 256, 257, 2045, 2048])
def test_bands_hold_each_row_once_and_in_order(count):
    rows = [row for band in range(BANDS) for row in band_rows(count, range(band, band + 1))]
    assert rows == list(range(count))
