"""`python -m ipu_core`"""

import sys

from ipu_core.cli import main

if __name__ == "__main__":
    sys.exit(main())
