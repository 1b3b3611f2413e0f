"""How large a file may be. docs/limits.md has the reasons."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from scaling.errors import UsageError


@dataclass(frozen=True)
class Limit:
    most_bytes: int
    of: str
    remedy: str

    def check(self, size_bytes: int, source: str) -> None:
        if size_bytes > self.most_bytes:
            raise UsageError(
                f"{source} is over the limit of {self.most_bytes / 1e9:g} GB for {self.of}: "
                f"{self.remedy}"
            )

    def chunks(self, file: IO[bytes], source: str) -> Iterator[bytes]:
        """Of a file whose size shows only as it is read."""
        size_bytes = 0
        while chunk := file.read(2**20):
            size_bytes += len(chunk)
            self.check(size_bytes, source)
            yield chunk


TEXT = Limit(2 * 10**9, "a file", "split it, or drop NCCL's line for each call (grep -v opCount)")
JSON = Limit(10**9, "JSON, which is held whole", "record fewer steps, sizes or samples")
