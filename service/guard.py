"""Who may ask: API keys, and the checks that keep web pages away from a local server."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.service.exchange import Exchange
from gemmserve.service.routes import docs
from gemmserve.service.settings import ServerSettings

RIGHTS = frozenset({"run", "store"})
_PROBES = ("/health", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
_NEED_NO_KEY = frozenset({*_PROBES, *docs.PATHS})


class Guard:
    def __init__(self, settings: ServerSettings) -> None:
        self._keys = _read_keys(settings.api_key_file) if settings.api_key_file else []
        # Otherwise a page could reach us through a name of its own that it points at 127.0.0.1.
        self._local_names_only = not self._keys and is_loopback(settings.host)

    def admit(self, exchange: Exchange) -> None:
        headers = exchange.headers
        host = headers.get(b"host", b"localhost")
        if self._local_names_only and not _names_loopback(host):
            raise GemmserveError(
                "this server answers only to localhost; to reach it by another name, set "
                "--api-key-file or --host",
                "forbidden",
            )
        origin = headers.get(b"origin")
        if origin is not None and origin.lower().partition(b"://")[2] != host.lower():
            raise GemmserveError("requests from other sites' pages are refused", "forbidden")
        if self._keys and exchange.scope["path"] not in _NEED_NO_KEY:
            self._check_key(exchange)

    def _check_key(self, exchange: Exchange) -> None:
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        offered = hashlib.sha256(key.strip()).digest()
        matches = [rights for digest, rights in self._keys if hmac.compare_digest(digest, offered)]
        if scheme.lower() != b"bearer" or not matches:
            raise GemmserveError("send a valid key, as Authorization: Bearer KEY", "unauthorized")
        method = exchange.scope["method"]
        needed = {"PUT": "store", "DELETE": "store", "POST": "run"}.get(method)
        if needed and not any(needed in rights for rights in matches):
            raise GemmserveError(f"this key lacks the right to {needed}", "forbidden")


def _read_keys(path: Path) -> list[tuple[bytes, frozenset[str]]]:
    """Digests of equal length, so that comparing them takes the same time for any key."""
    try:
        lines = path.expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError):
        raise invalid("api_key_file", f"is {path}, which cannot be read as UTF-8 text") from None
    keys = []
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        key, *words = line.split()
        rights = frozenset(" ".join(words).lower().replace(",", " ").split()) or RIGHTS
        if not rights <= RIGHTS:
            raise invalid(
                "api_key_file", f"line {number}: a key may be followed by run or store only"
            )
        keys.append((hashlib.sha256(key.encode()).digest(), rights))
    if not keys:
        raise invalid("api_key_file", f"is {path}, which holds no key")
    return keys


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


@lru_cache(maxsize=64)
def _names_loopback(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + host_header.decode("latin-1")).hostname or "")
    except ValueError:
        return False
