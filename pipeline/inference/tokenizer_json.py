"""A text encoder's tokenizer in the format of Hugging Face's `tokenizers`, which many languages can read."""

from typing import Any

from ...models.recurrent import RecurrentText
from ..data.tokens import clip_tokenizer

WORD_START = "▁"


def tokenizer_json(text: Any) -> dict[str, Any]:
    """It cuts and pads to the encoder's context, as the ONNX graph takes it."""
    padding = {"direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": ""}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": text.context, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": text.context}, **padding},
        **(_known_words(text.numbers) if isinstance(text, RecurrentText) else _clip(clip_tokenizer())),
    }


def _clip(source: Any) -> dict[str, Any]:
    start, end = ((source.decoder[number], number) for number in (source.sot_token_id, source.eot_token_id))
    words = {"type": "Split", "pattern": {"Regex": source.pat.pattern}, "behavior": "Removed", "invert": True}
    in_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "added_tokens": [{"id": number, "content": token, "special": True, **exact} for token, number in (start, end)],
        "normalizer": _normalizer(_replace("<PERSON>", "person"), {"type": "Lowercase"}),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, in_bytes]},
        "model": {
            "type": "BPE",
            "end_of_word_suffix": "</w>",
            "vocab": source.encoder,
            "merges": list(source.bpe_ranks),
        },
        "post_processor": {"type": "BertProcessing", "cls": start, "sep": end},
    }


def _known_words(numbers: dict[str, int]) -> dict[str, Any]:
    """A BPE with only whole words and no token for the unknown leaves unknown words out, as AttnGAN does."""
    marked = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": "always", "split": True}
    vocabulary = {WORD_START + word: number for word, number in numbers.items()}
    return {
        "normalizer": _normalizer({"type": "Lowercase"}, _replace(r"[^\p{L}\p{N}_]+", " "), _replace("[^ -~]", "")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marked]},
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": []},
    }


def _normalizer(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "normalizers": steps}


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
