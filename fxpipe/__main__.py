"""`python -m fxpipe` is the same as `fxpipe`."""

import sys

from fxpipe.cli import main

if __name__ == "__main__":
    sys.exit(main())
