"""BERTScore and BLEURT: the only part of the client that needs torch."""

from collections.abc import Sequence

import torch
from bert_score import score
from bert_score.utils import model2layers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

_BLEURT_TOKENS = 512

logging.set_verbosity_error()


def bertscore(model: str, references: Sequence[str], responses: Sequence[str]) -> list[float]:
    """F1, not rescaled. An empty response scores 0, as the library intends."""
    if model not in model2layers:
        raise ValueError("it is not among the models that bert-score has a tuned layer for")
    written = [number for number, response in enumerate(responses) if response]
    scores = [0.0] * len(responses)
    if written:
        pairs = [responses[n] for n in written], [references[n] for n in written]
        for number, f1 in zip(written, score(*pairs, model_type=model)[2].tolist(), strict=True):
            scores[number] = f1
    return scores


@torch.inference_mode()
def bleurt(model: str, references: Sequence[str], responses: Sequence[str]) -> list[float]:
    """`model` is a BLEURT checkpoint converted to a transformers classifier with one output."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    network, loading = AutoModelForSequenceClassification.from_pretrained(
        model, output_loading_info=True
    )
    if loading["missing_keys"] or network.config.num_labels != 1:
        raise ValueError("it has no trained head that gives one score")
    scores = []
    for reference, response in zip(references, responses, strict=True):
        inputs = tokenizer(
            [reference], [response], truncation=True, max_length=_BLEURT_TOKENS, return_tensors="pt"
        )
        scores.append(float(network(**inputs).logits))
    return scores
