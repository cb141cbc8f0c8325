"""What a check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    verdict: Literal["ok", "skip", "warn", "fail"]
    found: str
    advice: str | None = None  # what to change
    figures: dict[str, float] | None = None  # for --json

    @classmethod
    def failure(cls, check: str, error: Exception) -> "Finding":
        """Make a finding from one of our errors, which says what was found and, after its last colon, what to do."""
        found, _, advice = str(error).rpartition(": ")
        return cls(check, "fail", found, advice) if found else cls(check, "fail", advice)
