"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    severity: Literal["ok", "note", "FAULT"]
    subject: str
    description: str
    suggested_fix: str = ""
