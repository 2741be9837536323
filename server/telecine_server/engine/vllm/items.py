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
from telecine_server.engine.vllm.shared_tokens import HANDLE_FIELD, SharedTokens
from telecine_server.models.config import ModelOptions


class Item(NamedTuple):
    """One of vLLM's multimodal items, and where it is in the prompt."""

    modality: str
    key: str  # vLLM takes it as the item's hash.
    fields: Any  # A MultiModalKwargsItem.
    placeholder: Any  # A PlaceholderRange.
    is_video: bool  # Also true of a video that vLLM takes as images.
    shared: SharedTokens | None = None  # This reference keeps the memory open for vLLM.

    @property
    def end(self) -> int:
        return int(self.placeholder.offset + self.placeholder.length)


def engine_input(token_ids: list[int], items: Sequence[Item]) -> Any:
    """Returns a prompt that vLLM takes as it is, without running its processor."""
    if not items:
        return tokens_input(token_ids)
    fields, keys, placeholders = (defaultdict[str, list[Any]](list) for _ in range(3))
    for item in items:
        fields[item.modality].append(item.fields)
        keys[item.modality].append(item.key)
        placeholders[item.modality].append(item.placeholder)
    return mm_input(token_ids, MultiModalKwargsItems(dict(fields)), dict(keys), dict(placeholders))


def token_item(visual: MultiModalItem, shared: SharedTokens) -> Item:
    """Returns one item for all of an image's or video's tokens. A mask skips text among them."""
    layout = visual.layout
    assert visual.positions is not None
    # vLLM needs the modality only to compute M-RoPE positions, and some models take no videos.
    modality = visual.modality if layout.mm_kwargs else "image"
    values = {
        name: value[None]
        for name, value in {HANDLE_FIELD: shared.handle, **layout.mm_kwargs}.items()
    }
    on_host = MultiModalFieldConfig.batched(modality, keep_on_cpu=True)
    fields = MultiModalKwargsItems.from_hf_inputs(values, dict.fromkeys(values, on_host))
    first = int(visual.positions[0]) - layout.leading_tokens
    last = int(visual.positions[-1])
    is_embed = np.zeros(last + 1 - first, bool)
    is_embed[visual.positions - first] = True
    placeholder = PlaceholderRange(
        offset=first, length=len(is_embed), is_embed=torch.from_numpy(is_embed)
    )
    return Item(
        modality, visual.key, fields[modality][0], placeholder, layout.kind == "video", shared
    )


def frame_prompt(
    token_ids: list[int], visuals: Sequence[MultiModalItem], options: ModelOptions
) -> Any:
    """Returns the input of vLLM's own processor. Each item has an id, so vLLM hashes no pixels."""
    data, ids = defaultdict[str, list[Any]](list), defaultdict[str, list[str]](list)
    for visual in visuals:
        frames, layout = visual.data.cpu().numpy(), visual.layout
        if layout.kind == "video" and not layout.as_images:
            data["video"].append((frames, {**layout.mm_kwargs, "do_sample_frames": False}))
            ids["video"].append(visual.key)
        else:
            data["image"] += map(Image.fromarray, frames)
            ids["image"] += (f"{visual.key}-{number}" for number in range(len(frames)))
    processor_kwargs = {"images_kwargs": dict(options.image), "videos_kwargs": dict(options.video)}
    for rule in "fps", "num_frames":  # The frames are already picked.
        processor_kwargs["videos_kwargs"].pop(rule, None)
    return {
        "prompt_token_ids": token_ids,
        "multi_modal_data": dict(data),
        "multi_modal_uuids": dict(ids),
        "mm_processor_kwargs": {
            scope: values for scope, values in processor_kwargs.items() if values
        },
    }


def processed_items(processed: Any, visuals: Sequence[MultiModalItem]) -> list[Item]:
    """Returns the items in the output of vLLM's own processor."""
    image_is_frame: list[bool] = []  # For each of vLLM's images, whether it is from a video.
    for visual in visuals:
        if visual.layout.kind == "image":
            image_is_frame.append(False)
        else:
            image_is_frame += [True] * visual.layout.as_images
    items = []
    for modality, keys in processed["mm_hashes"].items():
        for number, key in enumerate(keys):
            fields = processed["mm_kwargs"][modality][number]
            placeholder = processed["mm_placeholders"][modality][number]
            is_video = modality == "video" or image_is_frame[number]
            items.append(Item(modality, key, fields, placeholder, is_video))
    return items
