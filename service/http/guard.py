"""Who may ask: API keys, and the checks that keep web pages away from a server without them."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import logging
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.settings import KEY_VARIABLE, ServerSettings

Key = tuple[bytes, frozenset[str]]  # its digest, and its rights

RIGHTS = frozenset({"run", "store"})
_NEEDED = {"POST": "run", "PUT": "store", "PATCH": "store", "DELETE": "store"}
# No outsider can register such a name, and so none can point one at us for a page of theirs.
_PRIVATE_NAMES = ("*.localhost", "*.svc", "*.local", "*.internal")

log = logging.getLogger("gemmserve")


class Guard:
    def __init__(self, settings: ServerSettings, open_paths: Iterable[str]) -> None:
        """`open_paths` need no key to be read."""
        self._key_file = settings.api_key_file
        self._keys = _read_keys(self._key_file)
        self._open_paths = frozenset(open_paths)
        self.authenticates = bool(self._keys or settings.ssl_ca_certs)
        listed = _read_hosts(settings.allowed_hosts)
        self._hosts = (*_PRIVATE_NAMES, *listed) if listed or not self.authenticates else ("*",)

    @property
    def has_keys(self) -> bool:
        return bool(self._keys)

    def admit(self, exchange: Exchange) -> None:
        """Gives the exchange its rights, or raises why it has none."""
        host = exchange.fields.get(b"host", b"localhost")
        if not _is_allowed(host, self._hosts):
            name = shorten(host.decode("latin-1"), 60)
            message = f"this server does not answer to {name}; add that to --allowed-hosts"
            raise GemmserveError(message, "forbidden")
        origin = exchange.fields.get(b"origin")
        if origin is not None and origin.lower().partition(b"://")[2] != host.lower():
            raise GemmserveError("requests from other sites' pages are refused", "forbidden")
        if not self._keys:
            exchange.rights = RIGHTS
        elif exchange.method in _NEEDED or exchange.scope["path"] not in self._open_paths:
            exchange.rights = self.rights_of(exchange.fields.get(b"authorization", b""))
            if needed := _NEEDED.get(exchange.method):
                exchange.require(needed, exchange.method)

    def reread_keys(self) -> None:
        """A file that cannot be used leaves the keys as they were."""
        try:
            self._keys = _read_keys(self._key_file)
        except GemmserveError as error:
            log.error("the keys were not read again", extra={"problem": str(error)})
        else:
            log.info("the keys were read again", extra={"keys": len(self._keys)})

    def rights_of(self, authorization: bytes) -> frozenset[str]:
        scheme, _, key = authorization.partition(b" ")
        offered = _digest(key)
        matches = [rights for digest, rights in self._keys if hmac.compare_digest(digest, offered)]
        if scheme.lower() != b"bearer" or not matches:
            raise GemmserveError("send a valid key, as Authorization: Bearer KEY", "unauthorized")
        return frozenset().union(*matches)


def _digest(key: bytes) -> bytes:
    """Of one length, so that comparing takes the same time for any key."""
    return hashlib.sha256(key.strip()).digest()


def _read_keys(file: Path | None) -> list[Key]:
    keys = _read_key_file(file) if file else []
    if key := os.environ.get(KEY_VARIABLE):
        if key.isspace():
            raise invalid(KEY_VARIABLE, "is blank; give it a key, or unset it")
        keys.append((_digest(os.fsencode(key)), RIGHTS))
    return keys


def _read_key_file(path: Path) -> list[Key]:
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
        keys.append((_digest(key.encode()), rights))
    if not keys:
        raise invalid("api_key_file", f"is {path}, which holds no key")
    return keys


def _read_hosts(text: str) -> list[str]:
    """A scheme or a port, as pasted from a browser, is passed over."""
    names = [_name_in(given.rpartition("//")[2]) for given in text.replace(",", " ").split()]
    if any(not name or (name != "*" and "*" in name.removeprefix("*.")) for name in names):
        raise invalid("--allowed-hosts", "must list names such as api.example.com or *.example.com")
    return [f"*{name}" if name.startswith(".") else name for name in names]


def _name_in(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


@lru_cache(maxsize=64)
def _is_allowed(host: bytes, patterns: tuple[str, ...]) -> bool:
    name = _name_in(host.decode("latin-1"))
    if any(name == one or (one[0] == "*" and name.endswith(one[1:])) for one in patterns):
        return True
    try:
        return ipaddress.ip_address(name) is not None
    except ValueError:
        return bool(name) and "." not in name
