"""`python -m dinodepth_ros` is the `dinodepth` command."""

import sys

from dinodepth_ros.tools.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
