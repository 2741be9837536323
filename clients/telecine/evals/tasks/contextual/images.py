"""Finds each item's image in a folder, or downloads and keeps it."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import httpx2

from telecine.errors import TelecineError, first_line
from telecine.evals.files import digest, write_bytes
from telecine.evals.images import opened
from telecine.evals.options import is_url
from telecine.evals.progress import ProgressBar

_AT_ONCE = 8
_TIMEOUT_SECONDS = 20
_MAX_BYTES = 64 * 2**20
_MAX_REDIRECTS = 10
_MAX_HOST_FAILURES = 8  # In a row. An offline host then costs one wait, not one for each image.


class Images(NamedTuple):
    """By URL, the file of each image that was found, and the reason for each that was not."""

    found: dict[str, Path]
    missing: dict[str, str]

    def of(self, url: str) -> Path:
        if url not in self.found:
            raise TelecineError(f"its image is missing: {self.missing[url]}")
        return self.found[url]


def gather(urls: Sequence[str], folder: Path | None, cache: Path) -> Images:
    """Finds the images in `folder`. If there is none, downloads them to the cache."""
    if folder:
        results = _find_in_folder(urls, folder)
    else:
        results = _download_all(urls, cache / "contextual-images-v1")
    pairs = list(zip(urls, results, strict=True))
    return Images(
        {url: result for url, result in pairs if isinstance(result, Path)},
        {url: result for url, result in pairs if isinstance(result, str)},
    )


def _key(location: str) -> tuple[str, ...]:
    """Returns a path's last folder and its name. S3 writes a space as "+", and a "+" as "%2B"."""
    path = unquote(location).replace("\\", "/").replace("+", " ").casefold()
    return tuple(f"/{path}".split("/")[-2:])


def _find_in_folder(urls: Sequence[str], folder: Path) -> list[Path | str]:
    """Returns each URL's file, or the reason that it has none."""
    by_name = defaultdict[str, list[Path]](list)
    for parent, _, names in os.walk(folder.absolute(), followlinks=True):
        for name in sorted(names):
            by_name[_key(name)[1]].append(Path(parent, name))
    keys = [_key(url.partition("?")[0] if is_url(url) else url) for url in urls]
    uses = Counter(name for _, name in keys)
    item_folders = {parent for parent, _ in keys if parent}

    def find(url: str, key: tuple[str, ...]) -> Path | str:
        named = by_name[key[1]]
        matches = [path for path in named if _key(str(path)) == key]
        if not matches and uses[key[1]] == 1:
            # A file in another item's folder is another image of the same name.
            matches = [path for path in named if _key(str(path))[0] not in item_folders]
        if len(matches) > 1:
            matches = [path for path in matches if unquote(url).endswith(f"/{path.name}")]
        if len(matches) == 1:
            return matches[0]
        return f"its name alone does not tell it apart in {folder}" if named else f"not in {folder}"

    return [find(url, key) for url, key in zip(urls, keys, strict=True)]


def _download_all(urls: Sequence[str], folder: Path) -> list[Path | str]:
    """Returns each URL's file, or the reason that it has none."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {url: folder / digest(url)[:32] for url in urls}
    if all(path.exists() for path in paths.values()):
        return [paths[url] for url in urls]
    failures = Counter[str]()  # By host.

    def fetch(url: str) -> Path | str:
        path = paths[url]
        if path.exists():
            return path
        if not is_url(url):
            return "there is no folder of images, and it is not an http(s) URL"
        host = ""
        try:
            host = urlsplit(url).netloc
            if failures[host] >= _MAX_HOST_FAILURES:
                return f"{host} does not answer"
            content = _download(client, url)
        except httpx2.HTTPStatusError as error:
            return f"{host} answered {error.response.status_code}"
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError):
            failures[host] += 1
            return f"{host} does not answer"
        except TelecineError as error:
            return str(error)
        failures[host] = 0
        write_bytes(path, content)
        return path

    results = []
    threads = ThreadPoolExecutor(_AT_ONCE)
    with _http_client() as client, ProgressBar(0, len(urls), "images") as progress:
        try:
            for result in threads.map(fetch, urls):
                results.append(result)
                progress.advance()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return results


def _http_client() -> httpx2.Client:
    try:
        # Nothing is decompressed, so that the size limit also bounds the memory used.
        return httpx2.Client(timeout=_TIMEOUT_SECONDS, headers={"Accept-Encoding": "identity"})
    except (ImportError, ValueError) as error:  # The environment names a proxy that it cannot use.
        raise TelecineError(f"cannot download images: {first_line(error)}") from error


def _download(client: httpx2.Client, url: str) -> bytes:
    content = bytearray()
    with closing(_get(client, quote(url, "%/:?=&+@,;"))) as response:
        for chunk in response.raise_for_status().iter_raw():
            content += chunk
            if len(content) > _MAX_BYTES:
                raise TelecineError(f"the download is over {_MAX_BYTES // 2**20} MiB")
    downloaded = bytes(content)
    with opened(downloaded, "the download") as image:
        image.load()
    return downloaded


def _get(client: httpx2.Client, url: str) -> httpx2.Response:
    """Follows redirects itself, because the library would read each one's body with no limit."""
    response = client.send(client.build_request("GET", url), stream=True)
    for _ in range(_MAX_REDIRECTS):
        redirect = response.next_request
        if redirect is None or not is_url(str(redirect.url)):
            break
        response.close()
        response = client.send(redirect, stream=True)
    return response
