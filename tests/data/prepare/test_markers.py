"""A special token's spelling is text, unless the corpus plainly uses it as structure."""

import pytest
from tokenizers import Tokenizer

from forge_ray.commands.inspect import decoded
from forge_ray.data.vocabulary import bytes_tokenizer
from forge_ray.errors import BadInput
from tests.support.datasets import SMOLLM2, cached_tokenizer, dataset_of, numbered_texts, prepared, stored_ids

CHAT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>"
EOS = 256


@pytest.mark.parametrize(
    "text",
    [
        "One.\n<|endoftext|>\nTwo.",
        "One.<|endoftext|>\nTwo.",
        "One. <|endoftext|> Two. <|endoftext|> Three. <|endoftext|> Four.",
        "One. <|endoftext|>\n",
    ],
)
def test_a_separator_in_a_text_file_must_be_explained(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(BadInput, match=r"(?s)a\.txt uses <\|endoftext\|>.*--separator.*--special-tokens"):
        prepared(tmp_path / "a.txt", tmp_path / "out")
    prepared(tmp_path / "a.txt", tmp_path / "out", special_tokens="text")
    assert stored_ids(tmp_path / "out") == [[*text.encode(), EOS]]


@pytest.mark.parametrize(
    "texts",
    [
        ["GPT-2 ends a text with <|endoftext|> and goes on."],
        ['eos = "<|endoftext|>"\n' * 5],
        [*numbered_texts(50), "An example:\n<|endoftext|>\n"],
    ],
)
def test_a_stray_spelling_stays_text(tmp_path, texts):
    assert sorted(stored_ids(dataset_of(tmp_path, "out", texts))) == sorted([*t.encode(), EOS] for t in texts)


@pytest.mark.parametrize("others", [0, 80])
def test_rendered_chats_are_refused_or_keep_their_tokens(tmp_path, others):
    path, texts = cached_tokenizer(SMOLLM2), [CHAT] * 20 + numbered_texts(others)
    options = {"tokenizer": path, "bos": "<|im_start|>", "eos": "<|im_end|>"}
    with pytest.raises(BadInput, match=r"uses <\|im_start\|> as a marker"):
        dataset_of(tmp_path, "out", texts, **options)
    ids = stored_ids(dataset_of(tmp_path, "out", texts, special_tokens="keep", **options))
    assert ids.count(Tokenizer.from_file(path).encode(CHAT).ids) == 20  # with no second BOS or EOS
    assert {(each[0], each[-1]) for each in ids} == {(1, 2)}


def test_inspect_tells_a_spelling_from_the_token():
    info = bytes_tokenizer()
    shown = decoded([*b"a<|endoftext|>b", EOS, *b"c"], Tokenizer.from_buffer(info.read_json()), info)
    assert shown == r"a\x3c|endoftext|>b<|endoftext|>c"
