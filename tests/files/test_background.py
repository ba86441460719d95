import threading
import time

from restride._files.background import Background


def test_the_thread_has_let_go_of_its_memory_when_wait_returns():
    """Or two writers' states would count against a limit on memory at once."""
    local, freed = threading.local(), []

    class SlowToFree:
        def __del__(self):
            time.sleep(0.05)
            freed.append(True)

    work = Background(lambda: setattr(local, "state", SlowToFree()))
    work.start()
    work.wait()
    assert freed
