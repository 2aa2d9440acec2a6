"""Ports in Flax, Equinox and Optax."""

import pytest

from tests.pairs import check_pair, pairs


@pytest.mark.parametrize("pair", list(pairs("libraries.py")))
def test_a_right_port_is_quiet_and_a_slip_has_its_line(pair):
    check_pair(pair)
