import csv
import shutil

import pytest

from tests.support.evals import endpoint, load, records

ATTACK = '=1+1 </script><img src=x onerror="window.ran=1"> [b] | \x1b[31m'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def hostile(cli, made, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    shutil.copy(made / "data/demo-1.mp4", folder)
    with (folder / "quiz.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "question", "A", "B", "answer", "task_type"])
        for n in range(30):
            kind = ATTACK if n == 29 else f"kind {n % 5}"
            writer.writerow(["demo-1.mp4", f"Number {n}? {ATTACK}", "x", "y", "AB"[n % 2], kind])
    options = "--out", folder / "run", "--frames", 5, "--preview-frames", 3
    with endpoint(lambda text: ATTACK if "r 7?" in text else "A") as served:
        cli("eval", "video-mme", folder / "quiz.csv", "--server", served.url, *options)
    return folder / "run"


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_in_a_browser(hostile, tmp_path):
    from playwright.sync_api import sync_playwright

    alone = shutil.copy(hostile / "report.html", tmp_path / "alone.html")
    requests, faults = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto(alone.as_uri())
        assert "29 of the 29 readable answers are A" in page.get_by_role("alert").inner_text()
        assert page.locator(".headlines strong").first.inner_text() == "50.0"
        bar = page.locator(".bar").first
        track = bar.locator("..").bounding_box()["width"]
        assert bar.bounding_box()["width"] == pytest.approx(track / 2, abs=1)
        assert page.locator("polygon").count() == 1

        articles = page.locator("article")
        assert articles.count() == 25
        page.get_by_role("button", name="Show more").click()
        assert articles.count() == 30
        page.locator("select[name=result]").select_option("unreadable")
        assert articles.count() == 1
        assert f"response: {ATTACK}" in articles.text_content()
        assert "3 of the 5 frames that the model saw" in articles.inner_text()
        widths = "all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))"
        assert articles.locator("img").evaluate_all(widths) == [192] * 3
        page.locator("select[name=result]").select_option("correct")
        page.get_by_label("search").fill("number 2")
        assert page.locator("#count").inner_text() == "6 of 30 questions"

        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.evaluate("window.ran") is None
    assert (faults, [url for url in requests if not url.startswith("data:")]) == (
        [],
        [alone.as_uri()],
    )


def test_text_stays_text_in_a_spreadsheet_markdown_and_a_terminal(cli, hostile):
    for name, column in ("questions.csv", "response"), ("scores.csv", "label"):
        with (hostile / name).open(encoding="utf-8-sig", newline="") as file:
            assert f"'{ATTACK}" in [row[column] for row in csv.DictReader(file)]
    assert r"\</script\>\<img" in (markdown := (hostile / "report.md").read_text())
    assert r"\[b\] \|" in markdown
    printed = cli("report", hostile).stdout
    assert "[b]" in printed
    assert "\x1b" not in printed


def test_a_run_records_how_to_repeat_it(cli, tiny_server, made, tmp_path):
    options = "--frames", 7, "--duration", "long", "--max-tokens", 4, "--temperature", 1.5
    runs = {"cold": 1, "warm": 1, "other": 2}
    for name, seed in runs.items():
        server = "--server", tiny_server.address
        cli("eval", "video-mme", made, "--out", tmp_path / name, *server, *options, "--seed", seed)
    cold, warm, other = (
        {record["id"]: record["answer"]["text"] for record in records(tmp_path / name)}
        for name in runs
    )
    assert cold == warm != other
    for state in "cold", "warm":
        assert load(tmp_path / state)["throughput"]["cache_state"] == state
    report = (tmp_path / "cold" / "report.md").read_text()
    for fact in "frames seen | 7", "temperature | 1.5", "thinking | false", "| 230400", '"python"':
        assert fact in report
