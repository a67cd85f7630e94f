"""Limit the timeout of Hub requests, and retry them with exponential backoff on HTTP 429, 5xx and lost connections."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import tenacity
from huggingface_hub import constants
from huggingface_hub.utils import httpx

logger = logging.getLogger(__name__)

# Waits of 2, 4, ..., 256, 256 and 256 seconds outlast the Hub's five-minute rate limit window three times.
MAX_ATTEMPTS, MAX_WAIT_SECONDS = 11, 256
MAX_HUB_TIMEOUT_SECONDS = 86_400
UNREACHABLE = "could not be reached"

Result = TypeVar("Result")


def retry_with_backoff(request: Callable[[], Result], retry_connection_errors: bool = True) -> Result:
    """Return `request()`, or raise `ConnectionError` if transient failures persist."""

    def should_retry(error: BaseException) -> bool:
        failure = get_transient_failure(error)
        return failure is not None and (retry_connection_errors or failure != UNREACHABLE)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        wait=tenacity.wait_exponential(multiplier=2, max=MAX_WAIT_SECONDS),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        before_sleep=lambda state: logger.warning("A Hub request failed. Retrying in %d s.", state.upcoming_sleep),
        reraise=True,
    )
    try:
        with limit_hub_timeout():
            return retrying(request)
    except Exception as error:
        if failure := get_transient_failure(error):
            raise ConnectionError(f"The Hub {failure}. Run the same command later to resume.") from error
        raise


@contextmanager
def limit_hub_timeout() -> Iterator[None]:
    """Cap HF_HUB_ETAG_TIMEOUT for the duration of a call. From 25 days on, it overflows in the Hub's HTTP client.

    `hf_hub_download` prefers this setting to its own `etag_timeout` argument, so no argument can override it.
    """
    if (timeout := constants.HF_HUB_ETAG_TIMEOUT) <= MAX_HUB_TIMEOUT_SECONDS:
        yield
        return
    constants.HF_HUB_ETAG_TIMEOUT = MAX_HUB_TIMEOUT_SECONDS
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = timeout


def get_transient_failure(error: BaseException) -> str | None:
    """Describe the failure if a later attempt may succeed."""
    for cause in iter_causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status == 429 or status >= 500:
            return f"answered {status}"
        if isinstance(cause, ConnectionError | httpx.TransportError):
            return UNREACHABLE
    return None


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception and each one that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
