"""Small ports that were written without sight of the matcher: quiet when right, and named when not."""

import pytest

from tests.pairs import check_pair, pairs


@pytest.mark.parametrize("pair", list(pairs("layers.py", "images.py", "training.py")))
def test_a_right_port_is_quiet_and_a_slip_has_its_line(pair):
    check_pair(pair)
