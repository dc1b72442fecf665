"""The `kernelwright` command."""

import sys

from kernelwright import _core


def main() -> None:
    sys.exit(_core.main(sys.argv[1:]))


if __name__ == "__main__":
    main()
