"""A bounded sample of a stream of unknown length."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class DecimatingBuffer(Generic[Item]):
    """Keeps at most `capacity` evenly spaced items, by doubling the stride on overflow."""

    capacity: int
    items: list[Item] = field(default_factory=list)
    _input_count: int = 0
    _stride: int = 1

    def add_item(self, item: Item) -> None:
        if self._input_count % self._stride == 0:
            self.items.append(item)
        if len(self.items) > self.capacity:
            self.items, self._stride = self.items[::2], 2 * self._stride
        self._input_count += 1
