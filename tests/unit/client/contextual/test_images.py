import io

from telecine.evals.tasks.contextual.images import gather
from tests.support.evals import http_server
from tests.support.media import ball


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
    ball("red").save(picture := io.BytesIO(), "PNG")
    pages = {
        "/a%2Bb%20c.png": picture.getvalue(),
        "/cut": picture.getvalue()[:200],
        "/page": b"<p>",
    }
    with http_server(
        lambda r: (200 if r.path in pages else 403, pages.get(r.path, b""), {})
    ) as host:
        urls = [f"{host.url}/{name}" for name in ("a%2Bb c.png", "cut", "page", "gone")]
        (tmp_path / "local.png").write_bytes(picture.getvalue())
        found, missing = gather([*urls, (tmp_path / "local.png").as_uri()], None, tmp_path)
    assert [path.read_bytes() for path in found.values()] == [picture.getvalue()]
    causes = "not a readable image", "not a readable image", "answered 403", "not an http(s) URL"
    assert all(cause in why for cause, why in zip(causes, missing.values(), strict=True))

    again, missing = gather(urls, None, tmp_path)
    assert again == found
    assert all("does not answer" in why for why in missing.values())
