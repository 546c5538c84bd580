"""Redis URLs, whose passwords must never be shown, and which hosts are this machine."""

import ipaddress
import os
import re
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from evalray.errors import InputError

PASSWORD_VARIABLE = "EVALRAY_REDIS_PASSWORD"
_FORM = "redis://[USER:PASSWORD@]HOST[:PORT][/DB][?name=NAME], or rediss:// for TLS"
_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)
_WITHOUT_SCHEME = re.compile(r"([^/]*@)?[\w.-]+:\d{2,5}(/\d+)?(\?.*)?")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def is_url(location: object) -> bool:
    """Mistyped URLs count too: taken for paths, they would be quoted with their passwords."""
    text = str(location)
    if _WITHOUT_SCHEME.fullmatch(text):
        return not os.path.exists(text)  # noqa: PTH110
    return bool(re.match(r"\s*(rediss?:|[\w+]{2,}:/)", text, re.IGNORECASE))


class RedisUrl:
    """Prints as the server, the database and the name alone."""

    def __init__(self, url: str) -> None:
        # No message quotes the URL: where it is malformed, any piece may be the password.
        malformed = InputError(
            f"A blocklist is a file, or a URL of the form {_FORM}. Percent-encode any of "
            f"/ ? # @ [ ] in a password, or put it in {PASSWORD_VARIABLE}."
        )
        try:
            parts = urlsplit(url.strip())
            self.port = parts.port or 6379
            self.database = int(parts.path.strip("/") or 0)
        except ValueError:
            raise malformed from None
        if parts.scheme not in ("redis", "rediss") or not parts.hostname or "#" in url:
            raise malformed
        if "@" in parts.query:
            raise malformed
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        self.host, self.is_secure = parts.hostname, parts.scheme == "rediss"
        self.name = options.pop("name", "default")
        self.user = unquote(parts.username or "") or None
        given = options.pop("password", None) or unquote(parts.password or "")
        self.password = given or os.environ.get(PASSWORD_VARIABLE) or None
        self.tls_options = options
        if not _NAME.fullmatch(self.name):
            raise InputError("A blocklist's ?name= is 1 to 100 letters, digits, '.', '-' or '_'.")
        if set(options).difference(_TLS_OPTIONS if self.is_secure else ()):
            raise InputError(
                f"A blocklist's URL takes the option name, and with rediss:// also "
                f"{', '.join(_TLS_OPTIONS)}. Drop the others."
            )

    def __repr__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        query = "" if self.name == "default" else f"?{urlencode({'name': self.name})}"
        return f"redis{'s' * self.is_secure}://{host}:{self.port}/{self.database}{query}"


def shown(location: object) -> str:
    """A blocklist's location as logs, errors and run folders may give it."""
    if not is_url(location):
        return str(location)
    try:
        return str(RedisUrl(str(location)))
    except InputError:
        return "(a malformed URL)"


class DiscreetText(str):
    def __repr__(self) -> str:
        return repr(shown(self))


def is_loopback(host: str) -> bool:
    """Names are not looked up: whoever owns one can point it anywhere."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
