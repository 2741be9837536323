"""A LoRA adapter for the language model."""

import json
import re

from safetensors import SafetensorError, safe_open

from telecine_server.errors import CannotStart
from telecine_server.models.checkpoint import fetch_folder, files_digest

_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_VISION = re.compile(r"vis(ual|ion)|connector|projector|merger|resampler|image_newline")


class Lora:
    """A LoRA's files, checked for what vLLM cannot apply."""

    def __init__(self, name: str) -> None:
        self.folder = fetch_folder(name, _FILES)
        config, weights = (self.folder / file for file in _FILES)
        try:
            settings = json.loads(config.read_bytes())
            self.rank: int = settings["r"]
            with safe_open(weights, "pt") as file:
                names = file.offset_keys()
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise CannotStart(f"{name} is not a LoRA with {' and '.join(_FILES)}") from error
        # vLLM would silently ignore each of these.
        if touched := next(filter(_VISION.search, names), None):
            raise CannotStart(
                f"the LoRA {name} changes the vision tower or connector, at {touched}: "
                "merge it into the model, and serve that"
            )
        if settings.get("rank_pattern") or settings.get("alpha_pattern"):
            raise CannotStart(f"the LoRA {name} scales each layer differently: merge it first")
        self.changes_head = any("lm_head" in each or "embed_tokens" in each for each in names)
        self.digest = files_digest([config, weights])
