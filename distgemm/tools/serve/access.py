"""Where the server listens, and whom it answers."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from pathlib import Path

from .settings import TOKEN_VARIABLE

BACKLOG = 1024
_LONGEST_TOKEN = 4096  # aiohttp takes headers of up to 8190 bytes


class Token:
    """Keeps a digest, so that a comparison's time tells nothing of the token, nor of its length."""

    def __init__(self, secret: bytes) -> None:
        self._digest = hashlib.sha256(secret).digest()

    def admits(self, authorization: str) -> bool:
        scheme, _, offered = authorization.partition(" ")
        digest = hashlib.sha256(offered.strip().encode(errors="surrogateescape")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"


def read_token(file: Path | None) -> Token | None:
    if file is not None:
        source = f"--token-file {file}"
        try:
            with file.open("rb") as stream:
                secret = stream.read(2 * _LONGEST_TOKEN)
        except OSError as error:
            raise ValueError(f"cannot read {source}: {error.strerror}") from None
    elif TOKEN_VARIABLE in os.environ:
        source, secret = TOKEN_VARIABLE, os.fsencode(os.environ[TOKEN_VARIABLE])
    else:
        return None
    secret = secret.strip()
    if not re.fullmatch(rb"[!-~]+", secret) or len(secret) > _LONGEST_TOKEN:
        raise ValueError(
            f"{source} must hold a token of 1 to {_LONGEST_TOKEN} ASCII characters and no spaces"
        )
    return Token(secret)


def listen(host: str, port: int, token: Token | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host: cannot resolve {host!r}: {error}") from None
    if token is None and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"--host {host} is not a loopback address, so it needs a bearer token: "
            f"set {TOKEN_VARIABLE} or give --token-file"
        )
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise ValueError(f"cannot listen on {host}, port {port}: {cause}") from None
