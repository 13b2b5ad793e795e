"""The bytes of a request's media: from data URLs, and from allowed hosts and folders."""

import asyncio
import base64
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from ssl import SSLContext
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import httpx

from hf_hybrid_spec.serving import limits

_WEB_PORTS = {"http": 80, "https": 443}
_ONLY_DATA = "send it as a data URL, or start the server with --allow-media for its {}"


class MediaAccess:
    """Fetches media. A request can make the server reach only what `--allow-media` names."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        """Each of `allowed` is a folder, or a host with or without a port."""
        self._folders: list[Path] = []
        self._hosts: set[tuple[str, int | None]] = set()
        for name in allowed:
            if name and Path(name).expanduser().is_dir():
                self._folders.append(Path(name).expanduser().resolve())
            else:
                self._hosts.add(_host_and_port(name))

    async def read(self, urls: list[str]) -> list[bytes]:
        """The content of each URL.

        Nothing is opened unless all are allowed. No thread waits for a host.
        """
        sources = await asyncio.to_thread(lambda: [self._source(url) for url in urls])
        allowance = _Allowance()
        try:
            async with asyncio.timeout(limits.FETCH_SECONDS), asyncio.TaskGroup() as group:
                reads = [group.create_task(self._read(source, allowance)) for source in sources]
        except TimeoutError:
            raise ValueError(f"its media took over {limits.FETCH_SECONDS} s to fetch") from None
        except ExceptionGroup as errors:
            raise ValueError(f"its media cannot be fetched: {errors.exceptions[0]}") from errors
        return [read.result() for read in reads]

    def _source(self, url: str) -> bytes | httpx.URL | Path:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            header, _, content = url.partition(",")
            is_encoded = header.endswith(";base64")
            return base64.b64decode(content) if is_encoded else unquote_to_bytes(content)
        if scheme in _WEB_PORTS:
            return self._allowed_address(url)
        return self._allowed_file(url2pathname(urlsplit(url).path) if scheme == "file" else url)

    def _allowed_address(self, url: str | httpx.URL) -> httpx.URL:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ValueError(f"{url!s:.80} is no address: {error}") from None
        ports = None, address.port or _WEB_PORTS.get(address.scheme)
        is_listed = any((address.host, port) in self._hosts for port in ports)
        if not (is_listed and address.scheme in _WEB_PORTS):
            raise ValueError(f"{url!s:.80} may not be fetched; {_ONLY_DATA.format('host')}")
        return address

    def _allowed_file(self, name: str) -> Path:
        """The real path of a file in an allowed folder. A refusal never tells if it exists."""
        if self._folders and len(name) < 4096:
            path = Path(os.path.realpath(name))
            if any(map(path.is_relative_to, self._folders)):
                return path
        raise ValueError(f"{name!r:.80} may not be read; {_ONLY_DATA.format('folder')}")

    async def _read(self, source: bytes | httpx.URL | Path, allowance: "_Allowance") -> bytes:
        if isinstance(source, bytes):
            return source
        if isinstance(source, Path):
            return await asyncio.to_thread(_read_file, source, allowance)
        # With no encoding, the bytes that are counted are the bytes that are held.
        headers = {"accept-encoding": "identity"}
        async with httpx.AsyncClient(headers=headers, verify=self._tls, timeout=None) as client:
            for _ in range(1 + limits.REDIRECTS):
                async with client.stream("GET", source) as response:
                    if response.next_request is None:
                        return await _read_response(response, allowance)
                    source = self._allowed_address(response.next_request.url)
        raise ValueError(f"an address may be redirected at most {limits.REDIRECTS} times")

    @cached_property
    def _tls(self) -> SSLContext:
        """Reading the certificates takes a while, so all fetches share them."""
        return httpx.create_ssl_context()


class _Allowance:
    """The bytes that one request may still make the server read."""

    def __init__(self) -> None:
        self._left = limits.MEDIA_BYTES

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ValueError(f"together they may have at most {limits.MEDIA_BYTES:,} bytes")


def _read_file(path: Path, allowance: _Allowance) -> bytes:
    if not path.is_file():  # a pipe or a device would never end
        raise ValueError(f"{path} is no file")
    allowance.spend(path.stat().st_size)
    return path.read_bytes()


async def _read_response(response: httpx.Response, allowance: _Allowance) -> bytes:
    if not response.is_success:
        raise ValueError(f"{response.url!s:.80} answered with status {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_raw():
        allowance.spend(len(chunk))
        content += chunk
    return bytes(content)


def _host_and_port(name: str) -> tuple[str, int | None]:
    """Parse `host` or `host:port`, with or without `https://` before it."""
    url = name if "://" in name else f"//{name}"
    try:
        address = httpx.URL(url)
        port = urlsplit(url).port
    except (httpx.InvalidURL, ValueError):
        address, port = httpx.URL(), None
    if not address.host or "*" in name or address.path not in ("", "/"):
        raise ValueError(
            f"--allow-media {name!r} is neither a folder that exists nor a host, such as "
            "images.example.com or 10.0.0.5:8080."
        )
    return address.host, port
