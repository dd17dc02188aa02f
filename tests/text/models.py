"""Real tokenizers from the Hugging Face Hub. Tests that need one skip if it cannot be had."""

import functools

import pytest

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]
TEXTS = [
    "Hello, world!",
    "",
    " two  spaces\n\tand 数据 🙂 café",
    "<|endoftext|> </s> [SEP]",
    "long " * 900,
]


@functools.cache
def file_of(model, name="tokenizer.json"):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(model, name)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
