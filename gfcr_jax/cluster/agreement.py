"""How the processes of one run agree. Unless a function says otherwise, all of them call it together."""

import contextlib
import datetime
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from gfcr_jax.errors import UserError, require

_MESSAGE_BYTES = 2048
_REPORT_SECONDS = 3600  # a process that dies is noticed much sooner, by its missing heartbeat


def highest(*values: int) -> list[int]:
    """The largest of each value in any process."""
    if jax.process_count() == 1:
        return [int(value) for value in values]
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def any_process(flag: bool) -> bool:
    return bool(highest(flag)[0])


def agreed_time(given: datetime.datetime | None) -> datetime.datetime:
    """`given`, or else the first process's local time: clocks and time zones differ."""
    own = (given or datetime.datetime.now()).isoformat(timespec="seconds")
    return datetime.datetime.fromisoformat(first_message(own) or own)


def first_message(message: str | None) -> str | None:
    """The message of the first process that has one."""
    if jax.process_count() == 1 or not any_process(bool(message)):
        return message
    own = (message or "").encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    every = multihost_utils.process_allgather(np.frombuffer(own, np.uint8))
    return every[every.any(axis=1).argmax()].tobytes().rstrip(b"\0").decode(errors="ignore")


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises in every process the `UserError` of any, so that none is left waiting for the others."""
    try:
        yield
    except UserError as error:
        first_message(str(error))
        raise
    if message := first_message(None):
        raise UserError(message)


def require_agreement(**facts: object) -> None:
    """Checks that each value is equal in all processes. Otherwise they could hang, or mix their data."""
    if jax.process_count() == 1:
        return
    digests = np.array([zlib.crc32(repr(fact).encode()) for fact in facts.values()], np.uint32)
    differing = (multihost_utils.process_allgather(digests) != digests).any(axis=0)
    names = ", ".join(itertools.compress(facts, differing)).replace("_", " ")
    require(not names, f"The processes disagree on: {names}. Give every host the same config and files.")


def report_to_first(topic: str, report: str) -> list[str]:
    """Gathers the reports. The first process gets all of them, and the others get an empty list.

    It uses no device, so it may run on a thread beside the step. Use each topic once.
    """
    if jax.process_index():
        _coordinator().key_value_set(f"gfcr/{topic}/{jax.process_index()}", report)
        return []
    reports = [report]
    for index in range(1, jax.process_count()):
        reports.append(_coordinator().blocking_key_value_get(f"gfcr/{topic}/{index}", _REPORT_SECONDS * 1000))
        _coordinator().key_value_delete(f"gfcr/{topic}/{index}")
    return reports


def spread(topic: str, news: str | None) -> str | None:
    """Posts `news` or, given None, returns what any process has posted. A process may call it alone."""
    if news is not None:
        _coordinator().key_value_set(f"gfcr/{topic}", news, allow_overwrite=True)
        return news
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # nothing is posted
        return _coordinator().key_value_try_get(f"gfcr/{topic}")
    return None


def _coordinator() -> Any:
    # JAX has no public name for its key-value store.
    return distributed.global_state.client
