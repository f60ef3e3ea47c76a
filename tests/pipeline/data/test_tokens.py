import open_clip
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tiger_gan.pipeline.data.tokens import MAX_CHARACTERS, token_numbers, tokenize

STOCK = open_clip.SimpleTokenizer()
PIECES = st.sampled_from(["'s", " 't", "&amp;", "Ã©", "<end_of_text>", " ", "Red", "\n", "“", "word " * 40])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(PIECES | st.text(st.characters(min_codepoint=32, max_codepoint=126))).map("".join))
@example("")
def test_tokens_are_open_clips(caption):
    found = tokenize([caption, "a"])
    assert torch.equal(torch.nn.functional.pad(found, (0, 77 - found.shape[1])), STOCK([caption, "a"]))


def test_only_the_start_of_a_huge_caption_is_tokenized():
    assert torch.equal(tokenize(["red " * 5_000_000]), STOCK(["red " * 100]))
    assert len(token_numbers("qz" * 20_000)) <= MAX_CHARACTERS
