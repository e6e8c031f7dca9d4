"""Requests to the host's own server. They never go through a proxy."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit


class Unhealthy(NamedTuple):
    """`is_absent`: nothing serves that address, as opposed to a server that is slow or sick."""

    reason: str
    is_absent: bool


def request(
    url: str, timeout: float, body: Mapping[str, Any] | None = None, api_key: str | None = None
) -> tuple[int, bytes]:
    """GET, or POST where there is a body. Returns the status and the reply, or raises OSError."""
    import http.client

    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=timeout)
    path = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            headers["Content-Type"] = "application/json"
            connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()
    except http.client.HTTPException as error:
        raise OSError(str(error) or type(error).__name__) from error
    finally:
        connection.close()


def try_health(url: str, timeout: float) -> Unhealthy | None:
    """Request the health URL. Return why it is unhealthy, or None on success."""
    try:
        status, _ = request(url, timeout)
    except OSError as error:
        return Unhealthy(error.strerror or str(error), isinstance(error, ConnectionRefusedError))
    return None if 200 <= status < 300 else Unhealthy(f"HTTP status {status}", status in (401, 404))
