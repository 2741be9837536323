"""Real architectures and processors, with so few random weights that the time is around them."""

from pathlib import Path

from tests.support.tiny_families import ARCHITECTURES, write_checkpoint

TINY_MODELS = {"tiny-qwen3-vl": "qwen3_vl", "tiny-qwen3.5": "qwen3_5"}


def write_tiny(name: str, folder: Path) -> Path:
    """The tests' checkpoint with one attention head and one layer in the tower.

    Attention over 12,000 tokens is slow on a CPU however narrow the model, and costs by the head.
    """
    config, processor = ARCHITECTURES[TINY_MODELS[name]]()
    vision = config.vision_config
    vision.depth = vision.num_heads = config.text_config.num_attention_heads = 1
    if getattr(vision, "deepstack_visual_indexes", None):
        vision.deepstack_visual_indexes = [0]
    return Path(write_checkpoint(config, processor, folder))
