"""The Cloud Storage client. Importing this makes it fsspec's `gcs`, so epath and Orbax use it too."""

import asyncio
import logging
from typing import Any

import aiohttp
import fsspec
import gcsfs
from gcsfs.retry import HttpError
from google.auth.exceptions import RefreshError, TransportError
from requests.exceptions import ProxyError

_log = logging.getLogger("gfcr_jax")
_REQUEST_SECONDS = 600  # by default, gcsfs waits for ever on a connection that has gone silent
_PAUSE_SECONDS = 10
_TEMPORARY_STATUSES = (408, 429, *range(500, 505))
_NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError, TransportError)


class BucketError(HttpError, OSError):
    """A refusal. It is an `OSError`, like a disk's, and still what gcsfs expects to catch."""


class PatientBuckets(gcsfs.GCSFileSystem):
    """Waits out an outage, where gcsfs gives up after half a minute. A run that stopped could not save."""

    # Until the service has answered, a failure to connect more likely means that there is no route to it.
    _has_answered = False

    def __init__(self, **options: Any):
        # Listings are not cached, because other processes write there too.
        super().__init__(**{"use_listings_cache": False, "requests_timeout": _REQUEST_SECONDS} | options)

    async def _call(self, *args: Any, **options: Any) -> Any:
        while True:
            try:
                response = await super()._call(*args, **options)
            except _NETWORK_ERRORS as error:
                cause = str(error) or type(error).__name__
                if not PatientBuckets._has_answered:
                    raise ConnectionError(f"Cloud Storage cannot be reached ({cause})") from error
            except ProxyError:  # gcsfs's name for this status
                cause = "Bad Gateway, 502"
            except HttpError as error:
                cause = str(error)
                if error.code not in _TEMPORARY_STATUSES and not _awaits_a_token(error):
                    reason = cause.removesuffix(f", {error.code}")  # which the new error adds again
                    raise BucketError({"code": error.code, "message": reason}) from error
            else:
                PatientBuckets._has_answered = True
                return response
            PatientBuckets._has_answered = True
            _log.warning("Cloud Storage is failing (%s). Waiting until it is back.", cause)
            await asyncio.sleep(_PAUSE_SECONDS)


def _awaits_a_token(error: HttpError) -> bool:
    """gcsfs reports any failure to refresh its token as a 401, even if the token's server is only down."""
    refresh = error.__cause__
    return isinstance(refresh, RefreshError) and (
        refresh.retryable or isinstance(refresh.__cause__, TransportError)
    )


fsspec.register_implementation("gcs", PatientBuckets, clobber=True)
# gcsfs logs a traceback whenever it gives up. The same error is reported in one line, above or by the caller.
logging.getLogger("gcsfs").addFilter(lambda record: not str(record.msg).startswith("_request "))
