"""Values over time, in bounded memory."""

from typing import Any

from dinodepth_ros.datasets.decimating_buffer import DecimatingBuffer

MAX_SAMPLES = 1500


class TimeSeries:
    def __init__(self) -> None:
        self._rows: DecimatingBuffer[dict[str, Any]] = DecimatingBuffer(MAX_SAMPLES)
        self._last: dict[str, Any] = {}

    def append_row(self, **row: Any) -> None:
        self._rows.add_item(row)
        self._last = row

    def to_columns(self) -> dict[str, list[Any]]:
        """Return evenly spaced rows and the last row, by column; {} if there are none."""
        rows = [*(row for row in self._rows.items if row is not self._last), self._last]
        return {name: [row[name] for row in rows] for name in self._last}
