"""Time-outs and bounded retries around `huggingface_hub`, whose client lacks both for most requests."""

import json
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from accel_trainer import watchdog
from accel_trainer.config.redaction import scrub
from accel_trainer.errors import AccelTrainerError, HubError

T = TypeVar("T")
logger = logging.getLogger(__name__)

# 409 and 412 mean that somebody else committed first; the next attempt starts from their commit.
_TEMPORARY_STATUSES = {408, 409, 412, 425, 429}
# The limit on commits is reported in the message, as in "You can retry this action in about 1 hour".
_WAIT_IN_MESSAGE = re.compile(r"retry[^.\d]* in (?:about )?(\d+) (second|minute|hour)", re.IGNORECASE)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}


@dataclass
class Limits:
    """All times are in seconds. The waits between attempts double."""

    silence: float = 120.0
    first_wait: float = 2.0
    longest_retry_after: float = 3600.0
    push_attempts: int = 7
    start_attempts: int = 4
    longest_wait_at_start: float = 20.0  # training does not wait longer for the Hub before step 1
    # Users report a limit of 128 commits an hour. Pushes during training use at most 80, leaving room for the last.
    commit_burst: int = 20
    commit_interval: float = 60.0


LIMITS = Limits()


class HubUnavailable(HubError):
    """The Hub failed in a way that may be temporary. `wait` is the time that it asked for, if any."""

    wait = 0.0


def with_retries(
    work: Callable[[], T],
    action: str,
    attempts: int,
    abandoned: threading.Event | None = None,
    *,
    longest_wait: float | None = None,
    warn: bool = True,
) -> T:
    """The result of `work`, which must be safe to repeat. The client's errors become HubErrors.

    With `warn`, the first retry is logged as a warning. Setting `abandoned` ends the wait between two attempts.
    """
    abandoned = abandoned or threading.Event()
    attempt = 0
    while True:
        attempt += 1
        _install_time_outs()
        try:
            return work()
        except AccelTrainerError:
            raise
        except Exception as error:
            wait = max(LIMITS.first_wait * 2 ** (attempt - 1), _retry_after(error))
            failure = f"could not {action}: {scrub(_describe(error))}"  # upload URLs are signed
            if not _is_temporary(error):
                raise HubError(failure) from error
            if wait > (LIMITS.longest_retry_after if longest_wait is None else longest_wait):
                unavailable = HubUnavailable(f"{failure}, and asks to be left alone for {wait:.0f} s")
                unavailable.wait = wait
                raise unavailable from error
            if attempt >= attempts or abandoned.is_set():
                raise HubUnavailable(f"{failure}, in the last of {attempt} attempts") from error
            level = logging.WARNING if warn and attempt == 1 else logging.INFO
            logger.log(level, "%s; trying again in %.0f s (attempt %d of %d)", failure, wait, attempt + 1, attempts)
            if abandoned.wait(wait):
                raise HubUnavailable(failure) from error


@contextmanager
def waiting_for_hub() -> Iterator[None]:
    """Tell the stall watchdog that this wait is not a stall. Requests have their own time-outs and attempts."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(0.2):
            watchdog.heartbeat()

    thread = threading.Thread(target=beat, name="hub-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def status_of(error: BaseException) -> int | None:
    response = _response_of(error)
    return None if response is None else response.status_code


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response_of(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _is_temporary(error: Exception) -> bool:
    """The classes of transport errors differ between the client's versions, so the permanent errors are listed."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    if (status := status_of(error)) is not None:
        return status >= 500 or status in _TEMPORARY_STATUSES
    if isinstance(error, json.JSONDecodeError):  # a gateway's error page, read before its status
        return True
    return not any(isinstance(cause, OfflineModeIsEnabled | ValueError | PermissionError) for cause in _causes(error))


def _retry_after(error: Exception) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers

    if (response := _response_of(error)) is None:
        return 0.0
    quota = parse_ratelimit_headers(response.headers)
    if quota is not None and quota.remaining == 0:
        return quota.reset_in_seconds
    if "Retry-After" not in response.headers and (stated := _WAIT_IN_MESSAGE.search(_describe(error))):
        return int(stated[1]) * _SECONDS[stated[2].lower()]
    asked = response.headers.get("Retry-After", "0").strip()
    try:
        return float(asked) if asked[:1].isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
    except ValueError:
        return 0.0


def _describe(error: Exception) -> str:
    if (response := _response_of(error)) is None:
        root = next((cause for cause in _causes(error) if type(cause).__module__.startswith("httpx")), error)
        return f"{type(root).__name__}: {root}"
    reasons = (getattr(cause, "server_message", None) for cause in _causes(error))
    reason = next(filter(None, reasons), response.reason_phrase)
    detail = f"; {error}" if type(error) is ValueError else ""  # what is wrong with a card's metadata
    return f"the Hub answered {response.status_code} ({reason}){detail}"


def _limit_silence(request: Any) -> None:
    given = request.extensions.get("timeout", {})
    phases = ("connect", "read", "write", "pool")
    request.extensions["timeout"] = {phase: given.get(phase) or LIMITS.silence for phase in phases}


def _with_time_outs(client: Any) -> Any:
    # A hook, because many of the client's calls pass `timeout=None`, which overrides a default.
    if _limit_silence not in client.event_hooks["request"]:
        client.event_hooks["request"].append(_limit_silence)
    return client


@dataclass
class _ClientsWithTimeOuts:
    factory: Callable[[], Any]

    def __call__(self) -> Any:
        return _with_time_outs(self.factory())


def _install_time_outs() -> None:
    from huggingface_hub import get_session, set_client_factory

    # After a failed connection the library makes a new client, so its factory needs the hook too. The factory may be
    # the user's own, and is only visible under a private name. Without that name, only the current client is hooked.
    factory = getattr(sys.modules[set_client_factory.__module__], "_GLOBAL_CLIENT_FACTORY", None)
    if factory is not None and not isinstance(factory, _ClientsWithTimeOuts):
        set_client_factory(_ClientsWithTimeOuts(factory))
    _with_time_outs(get_session())
