"""Tiny checkpoints whose files are laid out like the published ones, quirks included.

They are generated whole, so they need no published file.
"""

import json

import transformers as hf
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from tests.support.tiny_families import (
    ARCHITECTURES,
    QWEN_PARTS,
    THINKING,
    template,
    template_parts,
    write_checkpoint,
)
from tests.support.weights import write_qwen_weights

IMAGENET = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
# A piece of chat template that drops the thinking from the assistant's earlier turns.
DROP_EARLIER_THINKING = (
    "{% set kept = namespace(turns=[]) %}{% for turn in messages %}"
    "{% if turn.role == 'assistant' %}"
    "{% set said %}" + template_parts("turn.content", *QWEN_PARTS) + "{% endset %}"
    "{% set turn = dict(turn, content=said.rpartition('</think>')[2].lstrip()) %}{% endif %}"
    "{% set kept.turns = kept.turns + [turn] %}{% endfor %}{% set messages = kept.turns %}"
)
ANSWER_PREFIXES = {
    "qwen3_5": THINKING,
    "qwen3_5_moe": THINKING,
    "qwen4_exp": THINKING,
    "qwen3_vl_thinking": "{{ '<think>\\n' }}",
}


def write_lookalike(name, folder, change=lambda model: None):
    """`name` is one of ARCHITECTURES, or qwen3_vl_thinking, which always thinks."""
    config, processor = ARCHITECTURES[name.removesuffix("_thinking")]()
    if name == "internvl":
        # InternVL3.5's video config has the class's defaults: CLIP's statistics, and 384 pixels.
        vars(processor.image_processor).update(IMAGENET)
        processor.video_processor = hf.InternVLVideoProcessor()
    if not name.startswith("qwen"):
        return write_checkpoint(config, processor, folder, change)

    processor.tokenizer.save_pretrained(folder)
    text = template(*QWEN_PARTS)
    if name in ANSWER_PREFIXES:
        text = DROP_EARLIER_THINKING + template(*QWEN_PARTS, ANSWER_PREFIXES[name])
    files = {"config": _published_config(name, config), "chat_template": {"chat_template": text}}
    for stem, settings in (files | _processor_settings(name)).items():
        (folder / f"{stem}.json").write_text(json.dumps(settings))
    return write_qwen_weights(folder, processor.tokenizer.eos_token_id, change)


def _published_config(name, generated):
    config = generated.to_diff_dict()
    text, is_dense = config["text_config"], not hasattr(generated.text_config, "num_experts")
    config["architectures"] = [
        type(generated).__name__.replace("Config", "ForConditionalGeneration")
    ]
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = is_dense
    text["vocab_size"] += 24  # The head has rows for which the tokenizer has no token.
    if name == "qwen2_5_vl":
        del config["text_config"], text["model_type"]
        return config | text | {"torch_dtype": "bfloat16", "max_position_embeddings": 128000}
    text |= {"dtype": "bfloat16", "max_position_embeddings": 262144}
    if "layer_types" in text:
        text["mtp_num_hidden_layers"] = 1
    return config


def _processor_settings(name):
    if name == "qwen2_5_vl":  # It has no video config, so frames may be as large as images.
        kinds = {
            "processor_class": "Qwen2_5_VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
        }
        return {"preprocessor_config": kinds | {"min_pixels": 56**2, "max_pixels": 16384 * 28**2}}
    shared = {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
    shared |= dict.fromkeys(("image_mean", "image_std"), (0.5,) * 3)
    images = {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
    videos = {"size": {"shortest_edge": 64**2, "longest_edge": 12288 * 2048}}
    images["image_processor_type"] = "Qwen2VLImageProcessorFast"
    videos["video_processor_type"] = "Qwen3VLVideoProcessor"
    return {"preprocessor_config": shared | images, "video_preprocessor_config": shared | videos}
