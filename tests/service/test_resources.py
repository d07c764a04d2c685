import numpy as np
import pytest

import atoll
from atoll.runtime.request import Request
from atoll.service import nets, resources
from atoll.service.settings import ServiceSettings


def test_work_is_outranked_while_more_pressing_work_is_expected(monkeypatch):
    shared = resources.Resources(ServiceSettings(), 10**8)
    batch, camera, wake_word = (2, True), (0, True), (0, False)

    def outranked(now, *requests):
        monkeypatch.setattr(resources, "monotonic", lambda: now)
        return [shared.is_outranked(*request) for request in requests]

    assert outranked(1, batch, batch, camera, camera, batch) == [False, False, False, False, True]
    assert outranked(2, wake_word, camera, batch, wake_word) == [False, True, True, False]
    assert outranked(3 + resources.PRESSING_SECONDS, camera, batch) == [False, True]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_that_offers_its_cores_gives_the_same(threads):
    b = atoll.Builder()
    net = atoll.compile(b.build(b.tanh(b.input("x", (2000, 1000)))), threads=threads)
    x, request = np.random.default_rng(0).random((2000, 1000), np.float32), Request(1)
    request.offers_core = True
    np.testing.assert_array_equal(nets.run_stream(net.stream(), [x], request)[0], net.run(x)[0])
