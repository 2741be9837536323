"""The parts of ConTextual that need a server, an OCR model or torch."""

import shutil

import pytest

from telecine.demo import signs
from tests.support.contextual import RIGHT, overall, url, write_table
from tests.support.evals import endpoint, load, prompts, records


@pytest.fixture
def model():
    with endpoint(lambda text: "A cube.") as served:
        yield served


@pytest.fixture
def evaluate(cli, model, tmp_path, run):
    table = write_table(tmp_path / "balls")

    def call(*options, data=table, server=model.url):
        return cli("eval", "contextual", data, "--out", run, "--server", server, *options)

    return call


def test_on_a_real_server_whose_verdicts_are_unreadable(evaluate, tiny_server, run):
    judging = "--judge", tiny_server.address, "--judge-max-tokens", 2, "--judge-image"
    finished = evaluate("--max-tokens", 2, *judging, server=tiny_server.address)
    assert finished.stdout.startswith("4 of 4 answers were cut off by --max-tokens")
    assert "gave no readable verdict" in finished.stdout
    assert "4 were cut off by --judge-max-tokens" in finished.stdout
    assert list(overall(run)) == ["ROUGE-L"]
    assert prompts(run)[url("red")] == "[image]\nWhat is in red?"
    assert load(run, "sittings.json")["1"]["groups_at_once"] == 128
    [replies] = (run / "judges").iterdir()
    assert [len(record["answer"]["receipt"]["media"]) for record in records(replies)] == [1] * 8


def test_the_baselines_give_text_in_place_of_the_image(evaluate, model, tmp_path, run):
    signs.write_dataset(folder := tmp_path / "signs")
    header, _, second = (folder / "items.csv").read_text().splitlines()
    (folder / "items.csv").write_text(f"{header}\n{second}\n")  # OCR takes seconds an image.
    evaluate("--baseline", "ocr", data=folder)
    assert "Gate 12/Exit" in prompts(run)["images/demo-2.png"]
    shutil.rmtree(run)
    with endpoint(lambda text: "Two signs.") as captioner:
        evaluate("--baseline", "layout-ocr-caption", "--captioner", captioner.url, data=folder)
    assert "Gate 12     " in (text := prompts(run)["images/demo-2.png"])
    assert "Two signs." in text
    assert all(isinstance(each.body["messages"][0]["content"], str) for each in model.asked)
    assert captioner.asked[0].body["messages"][0]["content"][0]["type"] == "image_url"


def test_a_replaced_image_is_read_and_captioned_again(evaluate, tmp_path, run):
    signs.write_dataset(folder := tmp_path / "signs")
    header, first, _ = (folder / "items.csv").read_text().splitlines()
    (folder / "items.csv").write_text(f"{header}\n{first}\n")
    cut = {"message": {"content": "Two si"}, "finish_reason": "length"}
    replies = iter(["One sign.", cut])
    with endpoint(lambda text: next(replies)) as captioner:
        options = "--baseline", "layout-ocr-caption", "--captioner", captioner.url
        evaluate(*options, data=folder)
        shutil.copy(folder / "images/demo-2.png", folder / "images/demo-1.png")
        assert "1 of 1 captions were cut off" in evaluate(*options, data=folder).stdout
    assert "Gate 12" in (text := prompts(run)["images/demo-1.png"])
    assert "Two si" in text


def test_bertscore_and_bleurt(cli, evaluate, tmp_path, run):
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    encoder, folder = "distilbert-base-uncased", tmp_path / "bleurt"
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "initializer_range": 1.0}
    network = BertForSequenceClassification(BertConfig(num_labels=1, **sizes)).eval()
    for part in network, (tokenizer := AutoTokenizer.from_pretrained(encoder)):
        part.save_pretrained(folder)
    with endpoint(lambda text: "" if "black" in text else RIGHT.get(text, "A cube.")) as model:
        metrics = "--metric", f"bertscore={encoder}", "--metric", f"bleurt={folder}"
        evaluate(*metrics, server=model.url)
    bertscore, bleurt = (each["scores"] for each in load(run, "metrics.json"))
    assert bertscore[url("red")] == pytest.approx(1)
    assert bertscore[url("black")] == 0 < bertscore[url("blue")] < 0.95
    logits = network(**tokenizer("A blue ball.", "A cube.", return_tensors="pt")).logits
    assert bleurt[url("blue")] == pytest.approx(logits.item(), abs=1e-4)
    assert f"BERTScore ({encoder})" in overall(run)
    refused = cli("judge", run, "--metric", f"bleurt={encoder}", ok=False)
    assert "no trained head" in refused.stderr
