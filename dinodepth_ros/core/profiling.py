"""Wall time per stage. No result depends on it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_active_totals_s: ContextVar[dict[str, float] | None] = ContextVar("totals_s", default=None)


@contextmanager
def record_stage_times() -> Iterator[dict[str, float]]:
    """Yield a dictionary that accumulates this thread's seconds per stage name."""
    totals_s: dict[str, float] = defaultdict(float)
    token = _active_totals_s.set(totals_s)
    try:
        yield totals_s
    finally:
        _active_totals_s.reset(token)


@contextmanager
def profile_stage(name: str) -> Iterator[None]:
    """Time a block or a function. Stages must not nest. `dinodepth bench --json` lists `name`."""
    start_s = time.perf_counter()
    yield
    if (totals_s := _active_totals_s.get()) is not None:
        totals_s[name] += time.perf_counter() - start_s
