"""What the pool and a worker say to each other: a Call, and then a Result or a Failure."""

from collections.abc import Callable
from dataclasses import dataclass

from sharder.errors import SharderError


@dataclass(frozen=True)
class Call:
    """Asks for `function(shared, item)`. A function or shared value of None stands for that of the call before."""

    function: Callable[..., object] | None
    shared: bytes | None
    item: object


@dataclass(frozen=True)
class Result:
    value: object


@dataclass(frozen=True)
class Failure:
    """The call raised an exception. Only sharder's own are sure to survive pickling, so others travel as text."""

    summary: str
    traceback: str
    expected: SharderError | None
    is_crash: bool  # a panic in Rust or a lack of memory, after which a fresh process may do better
