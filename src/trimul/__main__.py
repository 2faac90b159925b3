"""`python -m trimul`."""

import sys

from trimul.harness.check import main

if __name__ == "__main__":
    sys.exit(main())
