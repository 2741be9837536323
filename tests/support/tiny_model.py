"""A SmolVLM with random weights and the real processor, small enough to answer at once."""

REAL_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def write_tiny_model(folder, change=lambda model: None):
    """`change` may edit the model's weights before they are saved."""
    # Imported here because every test run loads this module, and many need no transformers.
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    config = AutoConfig.from_pretrained(REAL_MODEL)
    config.pad_token_id = config.text_config.pad_token_id
    config.text_config.update(
        {
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "initializer_range": 0.1,
        }
    )
    config.vision_config.update(
        {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    AutoProcessor.from_pretrained(REAL_MODEL).save_pretrained(folder)
    return folder
