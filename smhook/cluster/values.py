"""Reading a launcher's variables and files, with errors that name them."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta

from smhook.cluster.worker import Worker
from smhook.config import checks
from smhook.exceptions import ConfigError


def variable(name: str) -> str | None:
    """An empty variable counts as unset."""
    return os.environ.get(name, "").strip() or None


def is_number(value: object) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", str(value)) is not None


def number(origin: str, value: object, least: int = 0) -> int:
    bounds = Meta(ge=least, lt=10**18, description=f"a whole number from {least}")
    return int(checks.checked(origin, value, Annotated[int, bounds], is_text=True))


def ranked(source: str, rank: tuple[str, object], size: tuple[str, object]) -> Worker:
    """A worker from a rank and a world size, each given as its origin and its value."""
    worker = Worker(index := number(*rank), number(*size, least=1), source)
    if index >= worker.world_size:
        raise ConfigError(f"{rank[0]} is {index}, but {size[0]} is only {worker.world_size}.")
    return worker


def json_file(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)


@contextlib.contextmanager
def reading(origin: str) -> Iterator[None]:
    """Blame `origin` for JSON that is missing, broken or of the wrong shape."""
    try:
        yield
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"{origin} cannot be read: {error.strerror}.") from None
    except KeyError as error:
        raise ConfigError(f"{origin} is malformed: it lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise ConfigError(f"{origin} is malformed: {error}.") from None
