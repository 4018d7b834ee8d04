"""`python -m hivetrain`."""

import sys

from hivetrain.cli import main

if __name__ == "__main__":
    sys.exit(main())
