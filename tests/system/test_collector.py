import gc

import pytest

from atoll.system.collector import collecting_seldom


@pytest.mark.parametrize("own", [(700, 10, 10), (0, 10, 10), (90_000, 5, 5)])
def test_the_program_s_own_pace_comes_back(own):
    usual = gc.get_threshold()
    gc.set_threshold(*own)
    own = gc.get_threshold()
    try:
        with (
            pytest.raises(KeyError),
            collecting_seldom(afterwards=False),
            collecting_seldom(afterwards=False),
        ):
            raise KeyError
        assert gc.get_threshold() == own
    finally:
        gc.set_threshold(*usual)
