"""Finds each item's image in a folder, or downloads and keeps it."""

import http.client
import os
import urllib.error
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from telecine.errors import TelecineError
from telecine.evals.backends.model import is_url
from telecine.evals.files import digest, write_bytes
from telecine.evals.images import opened
from telecine.evals.progress import ProgressBar

_AT_ONCE, _TIMEOUT_SECONDS, _MAX_BYTES = 8, 20, 64 * 2**20
_TRIES_FOR_A_HOST = 8  # So that a host that is offline costs one wait, not one for each image.


class Images(NamedTuple):
    found: dict[str, Path]  # By URL.
    missing: dict[str, str]  # Why, by URL.

    def of(self, url: str) -> Path:
        if url not in self.found:
            raise TelecineError(f"its image is missing: {self.missing[url]}")
        return self.found[url]


def gather(urls: Sequence[str], folder: Path | None, cache: Path) -> Images:
    """With a folder, nothing is downloaded."""
    results = (
        _in_folder(urls, folder) if folder else _downloaded(urls, cache / "contextual-images-v1")
    )
    pairs = list(zip(urls, results, strict=True))
    return Images(
        {url: result for url, result in pairs if isinstance(result, Path)},
        {url: result for url, result in pairs if isinstance(result, str)},
    )


def _key(location: str) -> tuple[str, ...]:
    """The last folder and the name. S3 writes a space as "+", and a "+" as "%2B"."""
    path = unquote(location).replace("\\", "/").replace("+", " ").casefold()
    return tuple(f"/{path}".split("/")[-2:])


def _in_folder(urls: Sequence[str], folder: Path) -> list[Path | str]:
    by_name = defaultdict[str, list[Path]](list)
    for parent, _, names in os.walk(folder.absolute(), followlinks=True):
        for name in sorted(names):
            by_name[_key(name)[1]].append(Path(parent, name))
    keys = [_key(url.partition("?")[0] if is_url(url) else url) for url in urls]
    uses, folders = Counter(name for _, name in keys), {parent for parent, _ in keys}

    def find(url: str, key: tuple[str, ...]) -> Path | str:
        named = by_name[key[1]]
        matches = [path for path in named if _key(str(path)) == key]
        if not matches and uses[key[1]] == 1:
            # A file in another item's folder is another image of the same name.
            matches = [path for path in named if _key(str(path))[0] not in folders - {""}]
        if len(matches) > 1:
            matches = [path for path in matches if unquote(url).endswith(f"/{path.name}")]
        if len(matches) == 1:
            return matches[0]
        return f"its name alone does not tell it apart in {folder}" if named else f"not in {folder}"

    return [find(url, key) for url, key in zip(urls, keys, strict=True)]


def _downloaded(urls: Sequence[str], folder: Path) -> list[Path | str]:
    folder.mkdir(parents=True, exist_ok=True)
    unanswered = Counter[str]()  # In a row, by host.

    def fetch(url: str) -> Path | str:
        if (path := folder / digest(url)[:32]).exists():
            return path
        if not is_url(url):
            return "there is no folder of images, and it is not an http(s) URL"
        host = ""
        try:
            if unanswered[host := urlsplit(url).netloc] >= _TRIES_FOR_A_HOST:
                return f"{host} does not answer"
            content = _get(url)
        except urllib.error.HTTPError as error:
            return f"{host} answered {error.code}"
        except (OSError, ValueError, http.client.HTTPException):
            unanswered[host] += 1
            return f"{host} does not answer"
        except TelecineError as error:
            return str(error)
        unanswered[host] = 0
        write_bytes(path, content)
        return path

    results = []
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        with ProgressBar(0, len(urls), "images") as progress:
            for result in threads.map(fetch, urls):
                results.append(result)
                progress.advance()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return results


def _get(url: str) -> bytes:
    with urllib.request.urlopen(quote(url, "%/:?=&+@,;"), timeout=_TIMEOUT_SECONDS) as reply:
        content: bytes = reply.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise TelecineError(f"the download is over {_MAX_BYTES // 2**20} MiB")
    with opened(content, "the download") as image:
        image.load()
    return content
