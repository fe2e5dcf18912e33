"""Which rank gets which stream."""

import numpy as np

from adaprompt_plugin.streams.plan import assign_to_ranks, plan_streams


def test_streams_are_dealt_by_the_work_that_is_left():
    sizes = dict(a=10, b=40, c=20, d=20, e=30)
    segments = {name: np.zeros((size, 3), int) for name, size in sizes.items()}
    streams = plan_streams(segments, 10, reset=True, reset_is_complete=True)

    def numbers():
        return [[stream.number for stream in hand] for hand in assign_to_ranks(streams, 2)]

    assert numbers() == [[1, 3], [0, 2, 4]]
    streams[1].position = 4
    assert numbers() == [[0, 4], [2, 3]]
