"""Clients for S3, and the cause and cure of each way in which a call fails."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from urllib.parse import urlsplit

from obstore.exceptions import BaseError, InvalidPathError
from obstore.store import S3Store

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.store.format import MARKER

_CHECKED = re.compile(r"AWS_(ENDPOINT|(DEFAULT_)?REGION|(SECRET_)?ACCESS_KEY|SESSION_TOKEN).*")
# obstore gives most faults one type, and S3's status and code only in the text.
_STATUS, _CODE = re.compile(r"status code: (\d{3})"), re.compile(r"<Code>(\w+)</Code>")
_BAD_KEY = re.compile(r'Path "(.*?)"(?: contained|: )', re.DOTALL)

log = logging.getLogger("gemmserve")


def check_variables() -> None:
    """obstore panics on these mistakes, or takes them for a wrong key."""
    for name, text in os.environ.items():
        if not _CHECKED.fullmatch(name):
            continue
        if not re.fullmatch(r"[!-~]*", text):
            raise GemmserveError(f"{name} holds a line break, a space or an odd character")
        if "ENDPOINT" in name and not _is_url(text):
            raise GemmserveError(f"{name} must be like https://HOST:PORT, or not be set")


def _is_url(text: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def connect(
    url: str, stall: float, headers: dict[str, str] | None = None, retries: int = 3
) -> S3Store:
    """`stall` is the seconds of silence after which a call fails."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Store(
        bucket,
        prefix=prefix or None,
        disable_bulk_delete=True,  # which not every server has
        client_options={
            "allow_http": True,  # it takes an endpoint that says http:// to use this
            "default_headers": headers or {},
            "read_timeout": timedelta(seconds=stall),
            "timeout": timedelta(days=1),  # a download takes as long as it takes
        },
        retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=stall)},
    )


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def status_of(error: BaseException) -> int | None:
    found = _STATUS.search(str(error))
    return int(found[1]) if found else None


def may_pass(error: BaseException) -> bool:
    """Whether a call that failed so is worth repeating."""
    return status_of(error) in (None, 408, 429, 500, 502, 503, 504)


@cache
def _first_user() -> int:
    """The process that has obstore's threads. A fork copies this, but not them."""
    return os.getpid()


@contextmanager
def calling(right: str, logged: bool = False) -> Iterator[None]:
    """Surrounds calls that need the right to get, list, put or delete.

    The monitor logs why reading fails, so only changes need to be `logged`.
    """
    if _first_user() != os.getpid():
        raise GemmserveError(
            "S3 cannot be used in a fork of a process that has used it; start this process with "
            "multiprocessing's spawn or forkserver method",
            "store_down",
        )
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        if logged:
            log.error("the bucket could not be changed", extra={"problem": first_line(error)})
        reason, code = _explain(error, right)
        raise GemmserveError(f"the store's bucket {reason}", code) from error


def _explain(error: Exception, right: str) -> tuple[str, str]:
    text, status = str(error), status_of(error)
    code = found[1] if (found := _CODE.search(text)) else ""
    if status == 507 or "Quota" in code or "StorageFull" in code:
        return "is full; delete weights or models, or give it more space", "store_full"
    if code == "EntityTooLarge":
        return "refuses so large a file in one piece; send it without a condition", "too_large"
    if isinstance(error, InvalidPathError):
        key = found[1] if (found := _BAD_KEY.search(text)) else "?"
        reason = f"cannot be listed while it holds the key {shorten(key)}; remove that"
    elif code in ("ExpiredToken", "TokenRefreshRequired", "InvalidToken"):
        reason = "says that this server's token is expired or invalid; renew AWS_SESSION_TOKEN"
    elif code == "RequestTimeTooSkewed":
        reason = "finds this server's clock wrong; set it"
    elif (
        code in ("AuthorizationHeaderMalformed", "PermanentRedirect") or "configured region" in text
    ):
        reason = "is in another region; set AWS_REGION"
    elif status in (401, 403):
        cure = f"check its AWS_ variables, and its right to {right}"
        reason = f"refuses this server's credentials; {cure}"
    elif status == 404 or isinstance(error, FileNotFoundError):
        reason = f"or its {MARKER} does not exist; create the bucket, or check --store"
    elif status:
        reason = f"answers {f'{status} {code}'.strip()}; retry later, or look at its log"
    elif "InvalidCertificate" in text:
        reason = "has a certificate that is not trusted; name its authority in SSL_CERT_FILE"
    else:
        reason = "cannot be reached; retry later, or check AWS_ENDPOINT_URL"
    return reason, "store_down"
