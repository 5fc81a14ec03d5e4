import pytest

from agentmem_stores.reopening import Reopening


def test_the_earlier_version_stays_open_until_a_later_one_opens():
    on_disk, closed = ["first"], []

    def open_latest(stack):
        stack.callback(closed.append, version := on_disk[-1])
        if version == "damaged":
            raise OSError(version)
        return version

    followed = Reopening(lambda: on_disk[-1], open_latest)
    assert (followed.current(), followed.current(), closed) == ("first", "first", [])
    on_disk.append("damaged")
    for _ in range(2):
        with pytest.raises(OSError, match="damaged"):
            followed.current()
    assert (followed.opened, followed.has_changed(), closed) == ("first", False, ["damaged", "damaged"])
    on_disk.append("second")
    assert followed.has_changed() and followed.current() == "second" and closed[-1] == "first"
    followed.close()
    assert closed[-1] == "second"
