"""The `kernelwright` command."""

import os
import signal
import sys

from kernelwright import _core


def main() -> None:
    # Python would notice Ctrl-C only when the command returned. Files are whole at any moment, so it may just end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.main(sys.executable, [os.fsencode(argument) for argument in sys.argv[1:]]))


if __name__ == "__main__":
    main()
