"""Runs an export or a build in a child process, which frees its memory and contains a crash.

`multiprocessing` is no option: it would import the user's main script again.
"""

import importlib
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

from dinodepth_ros.core.errors import DinoDepthError, format_error

ProgressCallback = Callable[[str], None]
_RECORD_PREFIX = "dinodepth job: "  # distinguishes log records from the libraries' output

logger = logging.getLogger(__name__)


def run_job(
    function: str, arguments: tuple[object, ...], on_progress: ProgressCallback = lambda _: None
) -> None:
    """Call "module:function". Its log messages are forwarded to this log and `on_progress`."""
    failure, last_line = "", ""
    command, pipe = [sys.executable, "-m", __name__, function], subprocess.PIPE
    # A new session shields the child from Ctrl-C. It exits when its stdin closes.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        child.stdin.write(pickle.dumps(arguments))
        child.stdin.flush()
        for line in child.stdout:
            output, is_record, record = line.decode(errors="replace").partition(_RECORD_PREFIX)
            if not is_record:
                logger.debug(output.rstrip())
                last_line = output.strip() or last_line
                continue
            level, text = json.loads(record)
            if level == logging.CRITICAL:
                failure = text
            else:
                logger.log(level, text)
                on_progress(text)
        child.wait()  # before stdin closes
    on_progress("")
    if child.returncode:
        outcome = "was killed, as for lack of memory" if child.returncode == -9 else "crashed"
        raise DinoDepthError(failure or f"{function} {outcome} ({child.returncode}): {last_line}")


class _ParentLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"{_RECORD_PREFIX}{json.dumps([record.levelno, record.getMessage()])}", flush=True)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _run_child(target: str) -> int:
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    package_logger = logging.getLogger("dinodepth_ros")
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(_ParentLogHandler())
    package_logger.propagate = False
    module, name = target.split(":")
    try:
        getattr(importlib.import_module(module), name)(*arguments)
    except (DinoDepthError, OSError) as error:
        package_logger.critical(error)
    except ImportError as error:
        package_logger.critical(
            f"cannot export the model: {format_error(error)}. A directory that `dinodepth export` "
            "has written on another machine also works"
        )
    except Exception as error:  # a library's, on a user's model
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        package_logger.critical(
            f"{name} failed with {type(root).__name__}: {' '.join(str(root).split())[:400]}"
        )
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(_run_child(sys.argv[1]))
