"""The cofab tool: `python -m cofab doctor`, `check` and `perf`."""

import os
import signal
import sys

from . import _native

if __name__ == "__main__":
    # The interpreter would see Ctrl-C only once the tool had returned, and it ignores a closed pipe.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(_native.run_tool([os.fsencode(argument) for argument in sys.argv[1:]]))
