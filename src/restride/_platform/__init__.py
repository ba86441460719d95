"""All that differs between operating systems. No other file may ask which one it is on.

`posix` says what each name does, and `windows` has the same names.
"""

import sys

if sys.platform == "win32":
    from restride._platform.windows.files import *  # noqa: F403
    from restride._platform.windows.machine import *  # noqa: F403
    from restride._platform.windows.process import *  # noqa: F403
else:
    from restride._platform.posix.files import *  # noqa: F403
    from restride._platform.posix.machine import *  # noqa: F403
    from restride._platform.posix.process import *  # noqa: F403
