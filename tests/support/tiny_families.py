"""Checkpoints with each family's real architecture and processor, and tiny random weights."""

import re

import transformers as hf
from safetensors.torch import load, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.weights import random_model

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CORPUS = "What happens in the video, and which picture shows it? user assistant seconds A B C D"
QWEN_VISION_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
QWEN_PARTS = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]
THINKING = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
TEXT = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 32768,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
SQUARE_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
SQUARE = {"height": 56, "width": 56}


def template_parts(content, image, video):
    """The piece of a chat template that writes a message's parts."""
    return (
        f"{{% for part in {content} %}}"
        f"{{{{ {{'image': {image!r}, 'video': {video!r}}}.get(part.type, part.text) }}}}"
        "{% endfor %}"
    )


def template(image="", video="", answer_prefix=""):
    """A ChatML template with these placeholders, and an optional `persona` variable."""
    return (
        "{% if persona %}<|im_start|>system\nYou are {{ persona }}.<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        + template_parts("message.content", image, video)
        + "{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
        + answer_prefix
    )


def train_tokenizer(special_tokens, sentencepiece=False):
    """Trains a tiny BPE tokenizer.

    With `sentencepiece` it acts like Llama's: it adds a start token, and a space before the text.
    """
    backend = Tokenizer(models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        backend.post_processor = processors.TemplateProcessing(
            f"{CONTROL_TOKENS[0]} $A", special_tokens=[(CONTROL_TOKENS[0], 0)]
        )
        alphabet = [chr(code) for code in range(10, 127)]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([CORPUS], trainer)
    backend.add_tokens(["<think>", "</think>"])
    ends = {"eos_token": CONTROL_TOKENS[2], "pad_token": CONTROL_TOKENS[0]}
    start = {"bos_token": CONTROL_TOKENS[0]} if sentencepiece else {}
    return hf.TokenizersBackend(
        tokenizer_object=backend, extra_special_tokens=special_tokens, **ends, **start
    )


def text_config(tokenizer, **more):
    return {**TEXT, "vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": None, **more}


def qwen(config_class, text, vision, patch=16, answer_prefix=""):
    tokenizer = train_tokenizer(QWEN_VISION_TOKENS)
    config = config_class(
        text_config=text_config(tokenizer, **text),
        vision_config={"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
        | {"out_hidden_size": 128, "patch_size": patch, **vision},
        **{
            f"{name}_id": tokenizer.convert_tokens_to_ids(token)
            for name, token in QWEN_VISION_TOKENS.items()
        },
    )
    pixel_limits = {"shortest_edge": 64**2, "longest_edge": 512**2}
    images = hf.Qwen2VLImageProcessor(size=pixel_limits, patch_size=patch)
    if patch == 14:
        processor_class, videos = (
            hf.Qwen2_5_VLProcessor,
            hf.Qwen2VLVideoProcessor(size=pixel_limits),
        )
    else:
        budget = {"shortest_edge": 4096, "longest_edge": 25165824}  # The published checkpoints'.
        processor_class, videos = hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor(size=budget)
    chat_template = template(*QWEN_PARTS, answer_prefix)
    return config, processor_class(images, tokenizer, videos, chat_template=chat_template)


def rope(section, **more):
    settings = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section}
    return {"rope_parameters": settings | more}


def qwen3_vl(config_class=hf.Qwen3VLConfig, **more):
    text = rope([12, 10, 10], mrope_interleaved=True) | more
    return qwen(config_class, text, {"deepstack_visual_indexes": [0, 1]})


def qwen3_5(config_class=hf.Qwen3_5Config, **more):
    text = rope([6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.5) | more
    text |= {
        "layer_types": ["linear_attention", "full_attention"],
        "max_position_embeddings": 262144,
    }
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return qwen(config_class, text, {}, answer_prefix=THINKING)


def qwen4_exp():
    """Its attention reads 32 chosen tokens, which is fewer than a video has."""
    text = {"hc_lowrank": 16, "indexer_budget": 32, "indexer_compress_ratio": 4}
    text |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    text |= {"ple_layer_ids": [1], "ngram_vocab_size_base": 97, "split_ngram_parts": 2}
    return qwen3_5(hf.Qwen4ExpConfig, **text, **EXPERTS, shared_expert_intermediate_size=64)


def qwen2_5_vl():
    vision = {"fullatt_block_indexes": [1], "tokens_per_second": 2}
    return qwen(hf.Qwen2_5_VLConfig, rope([12, 10, 10]), vision, patch=14)


def internvl():
    special_tokens = {"start_image_token": "<img>", "end_image_token": "</img>"}
    tokenizer = train_tokenizer(
        special_tokens | {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    )
    config = hf.InternVLConfig(
        text_config=text_config(tokenizer, model_type="qwen2", architectures=["Qwen2ForCausalLM"]),
        vision_config=SQUARE_TOWER | {"layer_scale_init_value": 1.0},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    images, videos = hf.GotOcr2ImageProcessor(size=SQUARE), hf.InternVLVideoProcessor(size=SQUARE)
    chat_template = template("<IMG_CONTEXT>\n", "<video>\n")
    return config, hf.InternVLProcessor(images, tokenizer, videos, 4, chat_template=chat_template)


def llava(name, text_type, tower_type, images, videos, **processor_options):
    special_tokens = {"image_token": "<image>", "video_token": "<video>"}
    tokenizer, grids = (
        train_tokenizer(special_tokens, text_type == "llama"),
        [[56, 112], [112, 56], [112, 112]],
    )
    config = getattr(hf, f"{name}Config")(
        text_config=text_config(tokenizer, model_type=text_type),
        vision_config=SQUARE_TOWER | {"model_type": tower_type, "patch_size": 7},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grids,
    )
    return config, getattr(hf, f"{name}Processor")(
        image_processor=images(image_grid_pinpoints=grids),
        video_processor=videos,
        tokenizer=tokenizer,
        chat_template=template("<image>\n", "<video>\n"),
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        **processor_options,
    )


def llava_onevision():
    def images(**more):
        return hf.LlavaOnevisionImageProcessor(size=SQUARE, **more)

    videos = hf.LlavaOnevisionVideoProcessor(size=SQUARE)
    return llava(
        "LlavaOnevision", "qwen2", "siglip_vision_model", images, videos, num_image_tokens=64
    )


def llava_next_video():
    sizes = {"size": {"shortest_edge": 56}, "crop_size": SQUARE}

    def images(**more):
        return hf.LlavaNextImageProcessor(**sizes, **more)

    videos = hf.LlavaNextVideoVideoProcessor(**sizes)
    options = {"patch_size": 7, "num_additional_image_tokens": 1}
    return llava("LlavaNextVideo", "llama", "clip_vision_model", images, videos, **options)


def llava_images():
    """LLaVA takes images and no video."""
    tokenizer = train_tokenizer({"image_token": "<image>"}, sentencepiece=True)
    config = hf.LlavaConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=SQUARE_TOWER | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, hf.LlavaProcessor(
        images, tokenizer, 14, chat_template=template("<image>\n"), **options
    )


def gemma3():
    special_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = train_tokenizer(special_tokens | {"image_token": "<image_soft_token>"})
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
    config = hf.Gemma3Config(
        text_config=text_config(tokenizer, **layers),
        vision_config=SQUARE_TOWER,
        mm_tokens_per_image=1,  # vLLM's CPU build has no two-way attention within an image.
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images, chat_template = hf.Gemma3ImageProcessor(size=SQUARE), template("<start_of_image>")
    return config, hf.Gemma3Processor(images, tokenizer, chat_template, image_seq_length=1)


def gemma2():
    """Gemma 2 takes only text, and its logits have a soft cap."""
    tokenizer = train_tokenizer({})
    tokenizer.chat_template = template()
    caps = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}
    return hf.Gemma2Config(**text_config(tokenizer, **caps)), tokenizer


ARCHITECTURES = {
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": lambda: qwen3_5(
        hf.Qwen3_5MoeConfig, **EXPERTS, shared_expert_intermediate_size=64
    ),
    "qwen4_exp": qwen4_exp,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": lambda: qwen3_vl(
        hf.Qwen3VLMoeConfig, **EXPERTS | {"moe_intermediate_size": 96}
    ),
    "qwen2_5_vl": qwen2_5_vl,
    "internvl": internvl,
    "llava_onevision": llava_onevision,
    "llava_next_video": llava_next_video,
    "llava": llava_images,
    "gemma3": gemma3,
    "gemma2": gemma2,
}


def write_family(name, folder, change=lambda model: None):
    """Writes one of ARCHITECTURES. `change` may edit the model before it is saved."""
    return write_checkpoint(*ARCHITECTURES[name](), folder, change)


def write_checkpoint(config, processor, folder, change=lambda model: None):
    model = random_model(config, multimodal=hasattr(processor, "tokenizer"), change=change)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    _use_published_weight_layout(folder / "model.safetensors", config.model_type)
    return folder


def _use_published_weight_layout(path, model_type):
    """transformers reads either layout, but writes one that vLLM does not read."""
    weights = {}
    for name, weight in load(path.read_bytes()).items():
        if model_type.startswith(("llava", "gemma3")):
            name = re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        if model_type == "qwen3_vl_moe" and weight.shape[1:] in ((192, 128), (128, 96)):
            weight = weight.transpose(1, 2).contiguous()
        weights[name] = weight
    save_file(weights, path, {"format": "pt"})
