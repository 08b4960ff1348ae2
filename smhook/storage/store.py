"""What writer and reader need from a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

#: A path within the store, and the start and end of the bytes wanted.
Span = tuple[str, int, int]


class Store(ABC):
    """Paths are relative to the run, with "/" between their parts, and never lead out of it."""

    #: What opens it again, and the same for showing, without any password.
    location: str
    url: str

    def url_of(self, path: str) -> str:
        return f"{self.url}/{path}"

    @abstractmethod
    def sizes(self, folder: str, prefix: str = "") -> dict[str, int]:
        """Path and size of every file under `folder`, at any depth, as they are now.

        Only the entries of `folder` whose names start with `prefix` are looked at.
        """

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Raises FileNotFoundError. A span that passes the file's end comes back short."""

    def read_many(self, spans: Sequence[Span]) -> list[bytes]:
        """Raises FileNotFoundError."""
        found = []
        for (path, _, _), data in zip(spans, self.read_present(spans), strict=True):
            if data is None:
                raise FileNotFoundError(f"{self.url_of(path)} does not exist.")
            found.append(data)
        return found

    def read_present(self, spans: Sequence[Span]) -> list[bytes | None]:
        """None for a file that is gone. A store that gains by it reads them all at once."""
        found: list[bytes | None] = []
        for span in spans:
            try:
                found.append(self.read(*span))
            except FileNotFoundError:
                found.append(None)
        return found

    def exists(self, path: str) -> bool:
        return self.read_present([(path, 0, 1)]) != [None]

    def put_new(self, path: str, data: bytes) -> bool:
        """As `put`, unless the file exists; then False. Atomic where the store allows."""
        if self.exists(path):
            return False
        self.put(path, data)
        return True

    @abstractmethod
    def put(self, path: str, data: bytes) -> None:
        """Write a file that readers see whole or not at all."""

    def put_file(self, path: str, source: str, progressed: Callable[[], None]) -> None:
        """As `put`, from a local file. A long transfer calls `progressed` now and then."""
        with open(source, "rb") as file:
            self.put(path, file.read())

    def limited(self, answer_secs: float, tries: int, busy_secs: float | None = None) -> "Store":
        """The same store, giving each request this long and this many tries.

        Throttling uses up no tries. It raises StoreBusy after `busy_secs`, or else `answer_secs`.
        """
        return self

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Remove files and free their space; those already gone are no error."""

    @abstractmethod
    def check_writable(self, must_delete: bool = False) -> None:
        """Raise StorageError if writing cannot work, or with `must_delete`, freeing space."""
