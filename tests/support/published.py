"""Qwen's published configs, templates and tokenizers, with tiny sizes and random weights."""

import json
import shutil

from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from tests.support.weights import write_qwen_weights

# Each folder under checkpoints/, and the folders that supply the files that it lacks.
PUBLISHED = {
    "qwen3_vl": [],
    "qwen3_vl_thinking": ["qwen3_vl"],
    "qwen3_vl_moe": ["qwen3_vl"],
    "qwen2_5_vl": [],
    "qwen3_5": [],
    "qwen3_5_moe": ["qwen3_5"],
    "qwen3_6": ["qwen3_5"],
    "qwen3_8": ["qwen3_5", "qwen3_6"],
}
# The heads keep their published size, and so their rotary sections.
_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
}
_VISION = {
    "depth": 3,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "fullatt_block_indexes": [1],
}


def write_published(name, data_folder, folder):
    """Writes one of PUBLISHED. `data_folder` is the folder that TELECINE_TEST_DATA names."""
    root = data_folder / "checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    for source in *PUBLISHED[name], name:
        for path in (root / source).iterdir():
            if path.stem == "chat_template":
                (folder / "chat_template.json").unlink(missing_ok=True)
            target = "config.json" if path.name.startswith("config.") else path.name
            shutil.copyfile(path, folder / target)
    config = _shrunk(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))

    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    ids = {token["content"]: int(number) for number, token in added.items()}
    if not (folder / "merges.txt").exists():
        for file in "merges.txt", "vocab.json":
            shutil.copyfile(root / "qwen3_vl" / file, folder / file)
    if not (folder / "vocab.json").exists():
        _write_vocabulary(folder, size=min(ids.values()))
    Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return write_qwen_weights(folder, end=ids["<|im_end|>"])


def _shrunk(config):
    config.pop("quantization_config", None)  # The weights are written in bfloat16.
    text, vision = config.get("text_config", config), config["vision_config"]
    for part, sizes in (text, _TEXT), (vision, _VISION):
        part.update({name: size for name, size in sizes.items() if name in part})
    if "layer_types" in text:
        del text["layer_types"][text["num_hidden_layers"] :]
    if vision.get("deepstack_visual_indexes"):
        vision["deepstack_visual_indexes"] = [0, 1, 2]
    if config["model_type"] == "qwen2_5_vl":
        # Its head size follows from its width, and this copy's context was edited.
        text |= {"num_attention_heads": 1, "max_position_embeddings": 128000}
    return config


def _write_vocabulary(folder, size):
    """Rebuilds vocab.json from merges.txt, padded so that the added tokens keep their ids."""
    merges = (folder / "merges.txt").read_text().removesuffix("\n").split("\n")
    merged = (line.replace(" ", "") for line in merges if not line.startswith("#version"))
    tokens = [*dict.fromkeys([*sorted(ByteLevel.alphabet()), *merged])]
    tokens += (f"[unused {number}]" for number in range(len(tokens), size))
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
