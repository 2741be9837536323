"""A request's images and videos in the form that vLLM takes them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from vllm.inputs.engine import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from telecine_server.engine.base import MultiModalItem
from telecine_server.engine.vllm.shared_tokens import FIELD, SharedTokens
from telecine_server.models.config import ModelOptions


class Item(NamedTuple):
    modality: str
    key: str
    fields: Any
    place: Any
    is_video: bool
    shared: SharedTokens | None = None  # Held, so that vLLM can still open them.

    @property
    def end(self) -> int:
        return int(self.place.offset + self.place.length)


def engine_input(token_ids: list[int], items: Sequence[Item]) -> Any:
    if not items:
        return tokens_input(token_ids)
    fields, keys, places = (defaultdict[str, list[Any]](list) for _ in range(3))
    for item in items:
        fields[item.modality].append(item.fields)
        keys[item.modality].append(item.key)
        places[item.modality].append(item.place)
    return mm_input(token_ids, MultiModalKwargsItems(dict(fields)), dict(keys), dict(places))


def token_item(visual: MultiModalItem, shared: SharedTokens) -> Item:
    """One item covers a whole video, with a mask over the text between its frames."""
    layout = visual.layout
    assert visual.positions is not None
    # vLLM knows a video as one only where it has positions of its own.
    modality = visual.modality if layout.mm_kwargs else "image"
    values = {
        name: value[None] for name, value in {FIELD: shared.handle, **layout.mm_kwargs}.items()
    }
    on_host = MultiModalFieldConfig.batched(modality, keep_on_cpu=True)
    fields = MultiModalKwargsItems.from_hf_inputs(values, dict.fromkeys(values, on_host))
    first, last = int(visual.positions[0]) - layout.leading_tokens, int(visual.positions[-1])
    is_embed = np.zeros(last + 1 - first, bool)
    is_embed[visual.positions - first] = True
    place = PlaceholderRange(
        offset=first, length=len(is_embed), is_embed=torch.from_numpy(is_embed)
    )
    return Item(modality, visual.key, fields[modality][0], place, layout.kind == "video", shared)


def frame_prompt(
    token_ids: list[int], visuals: Sequence[MultiModalItem], options: ModelOptions
) -> Any:
    """What vLLM's own processor takes. The ids spare it hashing pixels to look in its cache."""
    data, ids = defaultdict[str, list[Any]](list), defaultdict[str, list[str]](list)
    for visual in visuals:
        frames, layout = visual.data.cpu().numpy(), visual.layout
        if layout.kind == "video" and not layout.as_images:
            data["video"].append((frames, {**layout.mm_kwargs, "do_sample_frames": False}))
            ids["video"].append(visual.key)
        else:
            data["image"] += map(Image.fromarray, frames)
            ids["image"] += (f"{visual.key}-{number}" for number in range(len(frames)))
    scoped = {"images_kwargs": dict(options.image), "videos_kwargs": dict(options.video)}
    for rule in "fps", "num_frames":  # The frames are already picked.
        scoped["videos_kwargs"].pop(rule, None)
    return {
        "prompt_token_ids": token_ids,
        "multi_modal_data": dict(data),
        "multi_modal_uuids": dict(ids),
        "mm_processor_kwargs": {scope: values for scope, values in scoped.items() if values},
    }


def processed_items(processed: Any, visuals: Sequence[MultiModalItem]) -> list[Item]:
    # Which of the images are a video's frames.
    are_frames = [
        visual.layout.kind == "video"
        for visual in visuals
        for _ in range(visual.layout.as_images or visual.layout.kind == "image")
    ]
    tables = processed["mm_hashes"], processed["mm_kwargs"], processed["mm_placeholders"]
    return [
        Item(modality, key, fields, place, modality == "video" or are_frames[number])
        for modality in processed["mm_hashes"]
        for number, (key, fields, place) in enumerate(
            zip(*(table[modality] for table in tables), strict=True)
        )
    ]
