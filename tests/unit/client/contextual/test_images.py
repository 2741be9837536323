import gzip
import io

from telecine.evals.tasks.contextual import images
from telecine.evals.tasks.contextual.images import gather
from tests.support.evals import http_server
from tests.support.media import ball


def png():
    file = io.BytesIO()
    ball("red").save(file, "PNG")
    return file.getvalue()


PNG = png()


def test_a_folder_is_matched_by_folder_and_name_or_by_a_name_that_is_unique(tmp_path):
    expected = {
        "time/same.jpg": "deep/time/same.jpg",
        "web/same.jpg": "web/same.jpg",
        "app/same.jpg": None,
        "time/clock%2B1.png": "clock+1.png",
        "time/clock%2B2.png": "clock%2B2.png",
        "app/N01.JPEG": "other/n01.jpeg",
        "app/twice.png": None,
        "app/elsewhere.png": None,
    }
    for name in (
        *filter(None, expected.values()),
        "same.jpg",
        "a/twice.png",
        "b/twice.png",
        "web/elsewhere.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    urls = {f"http://127.0.0.1:9/{path}": name for path, name in expected.items()}
    found, missing = gather(list(urls), tmp_path, tmp_path / "unused")
    assert found == {url: tmp_path / name for url, name in urls.items() if name}
    assert list(missing) == [url for url, name in urls.items() if not name]


def test_downloads_are_checked_and_kept(tmp_path):
    pages = {
        "/a%2Bb%20c.png": PNG,
        "/cut": PNG[:200],
        "/page": b"<p>",
    }
    with http_server(
        lambda r: (200 if r.path in pages else 403, pages.get(r.path, b""), {})
    ) as host:
        urls = [f"{host.url}/{name}" for name in ("a%2Bb c.png", "cut", "page", "gone")]
        (tmp_path / "local.png").write_bytes(PNG)
        found, missing = gather([*urls, (tmp_path / "local.png").as_uri()], None, tmp_path)
    assert [path.read_bytes() for path in found.values()] == [PNG]
    causes = "not a readable image", "not a readable image", "answered 403", "not an http(s) URL"
    assert all(cause in why for cause, why in zip(causes, missing.values(), strict=True))

    again, missing = gather(urls, None, tmp_path)
    assert again == found
    assert all("does not answer" in why for why in missing.values())


def test_redirects_are_followed_but_not_forever_or_to_a_local_file(tmp_path):
    (tmp_path / "local.png").write_bytes(PNG)
    moved = {"/moved": "/image", "/loop": "/loop", "/local": (tmp_path / "local.png").as_uri()}

    def respond(request):
        if request.path in moved:
            return 302, b"", {"Location": moved[request.path]}
        return 200, PNG, {}

    with http_server(respond) as host:
        found, missing = gather([host.url + path for path in moved], None, tmp_path)
    assert found[f"{host.url}/moved"].read_bytes() == PNG
    assert list(missing) == [f"{host.url}/loop", f"{host.url}/local"]
    assert all(why.endswith("answered 302") for why in missing.values())


def test_a_download_is_limited_in_size_and_never_decompressed(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_MAX_BYTES", 2**20)
    replies = {
        "/large": (200, PNG + bytes(2**20), {}),
        "/packed": (200, gzip.compress(PNG + bytes(2**21)), {"Content-Encoding": "gzip"}),
    }
    with http_server(lambda request: replies[request.path]) as host:
        found, missing = gather([host.url + path for path in replies], None, tmp_path)
    assert not found
    assert list(missing.values()) == [
        "the download is over 1 MiB",
        "the download is not a readable image",
    ]
    assert {request.headers["Accept-Encoding"] for request in host.seen} == {"identity"}


def test_a_host_that_keeps_failing_is_not_asked_for_every_image(tmp_path):
    cut_short = 200, PNG, {"Content-Length": len(PNG) + 1}
    with http_server(lambda request: cut_short) as host:
        _, missing = gather([f"{host.url}/{n}" for n in range(40)], None, tmp_path)
    assert len(missing) == 40
    assert all("does not answer" in why for why in missing.values())
    assert 8 <= len(host.seen) <= 16
