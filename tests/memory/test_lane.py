import contextlib
import threading

import pytest

from lightning_megatrain.memory.lane import DELIVERY, Lane


@pytest.fixture
def lane():
    with contextlib.closing(Lane(None)) as lane:
        yield lane


class Download(threading.Event):
    query = threading.Event.is_set


def test_jobs_run_by_rank_once_their_download_has_ended(lane):
    download, order = Download(), []
    ranks = {"late": 5, "first delivery": DELIVERY, "soon": 1, "second delivery": DELIVERY}
    for name, rank in ranks.items():
        lane.submit(name, lambda name=name: order.append(name), download, rank)
    assert not threading.Event().wait(0.02) and not order
    with lane._changed:  # They all arrive between two of the lane's looks.
        download.set()
    lane.close()
    assert order == ["first delivery", "second delivery", "soon", "late"]


def test_the_job_that_is_waited_for_goes_first(lane):
    class OnceWanted:
        def query(self):
            return lane._wanted is not None

    order = []
    jobs = [lane.submit("job", lambda rank=rank: order.append(rank), OnceWanted(), rank) for rank in (DELIVERY, 0, 1)]
    jobs[2].wait()
    lane.close()
    assert order == [DELIVERY, 1, 0]


def test_an_error_is_raised_once_and_later_jobs_still_run(lane):
    failing, later = lane.submit("job", lambda: 1 / 0, None, 0), lane.submit("job", lambda: 7, None, 0)
    assert later.wait() == 7
    with pytest.raises(ZeroDivisionError):
        failing.wait()
    assert failing.wait() is None
