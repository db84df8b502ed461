"""`python -m dinodepth_ros.node` is the `depth_node` executable."""

import sys
from importlib import import_module

from dinodepth_ros.core.errors import format_error


def start_node(*, record: bool = False) -> int:
    try:
        from dinodepth_ros.ros.node.main import run_node

        # The depth node must start without the libraries for bags.
        module, name = (
            ("tools.record.node", "RecordNode") if record else ("ros.node.depth_node", "DepthNode")
        )
        node_class = getattr(import_module(f"dinodepth_ros.{module}"), name)
    except ImportError as error:
        print(f"dinodepth: {format_error(error)}", file=sys.stderr)
        return 1
    return run_node(node_class)


if __name__ == "__main__":
    sys.exit(start_node())
