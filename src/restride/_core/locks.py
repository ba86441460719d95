"""Locks that Ctrl-C cannot leave locked, if they are taken with `with`."""

import sys

__all__ = ["Lock", "RLock"]

if sys.version_info[:2] == (3, 14):
    import _thread

    class RLock(_thread.RLock):
        """Python 3.14 runs signal handlers after a native `__enter__`, and then skips `__exit__`.

        It runs none after one that is written in Python. See python/cpython#148874.
        """

        __slots__ = ()

        def __enter__(self) -> None:
            try:
                self.acquire()
            except BaseException:
                if self._is_owned():  # or else it was still waiting
                    self.release()
                raise

    Lock = RLock  # only this kind knows its owner
else:
    from threading import Lock, RLock
