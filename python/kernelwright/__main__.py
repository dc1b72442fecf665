"""The `kernelwright` command."""

import os
import signal
import sys

from kernelwright import _core


def _join_cluster(address: str, use_gpu: bool) -> object:
    try:
        from kernelwright.cluster import Cluster
    except ModuleNotFoundError as error:
        raise _core.UserError(f"--ray needs {error.name}: pip install 'kernelwright[ray]'") from None
    return Cluster(address, use_gpu)


def main() -> None:
    # Python would notice Ctrl-C only when the command returned. Files are whole at any moment, so it may just end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.main(sys.executable, _join_cluster, [os.fsencode(argument) for argument in sys.argv[1:]]))


if __name__ == "__main__":
    main()
