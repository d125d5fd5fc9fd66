"""Makes a starting interpreter the fork server; launch.py puts this first on its path.

The server never gets past this module. Each replica that it forks does, and goes on with Python's
start-up where it was.
"""

import os
import sys


def _serve() -> None:
    if "STAYLINE_FORK_SERVER" not in os.environ:
        os.write(1, b"fork server")
        os._exit(0)
    # First, so that it sees the modules that the server imports for its own use too.
    from import_record import Recorder

    recorder = Recorder()
    import fork_server

    fork_server.serve(recorder)


try:
    _serve()
except BaseException as error:
    # `site` would report it, and go on to the user's program.
    reason = error.code if isinstance(error, SystemExit) else repr(error)
    os.write(2, os.fsencode(f"\n{reason}\n"))
    os._exit(1)

# The one that this has stood in front of. If there is none, `site` expects just that error.
del sys.modules[__name__]
__import__(__name__)
