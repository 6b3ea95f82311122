"""Ids are those of `tokenizers`, whichever library makes them."""

import itertools
import json
import random
import sysconfig
from functools import cache
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from forge_ray.data.prepare import fast, pipeline
from forge_ray.data.prepare.encoder import Encoder
from forge_ray.errors import BadInput
from tests.support.datasets import GPT2, SMOLLM2, cached_tokenizer, dataset_of, stored_ids

LLAMA_3 = "HuggingFaceTB/SmolLM3-3B"  # Llama 3's vocabulary and rules, and not gated
PIECES = [
    *" \n\t\r'''astTSdm019.,-=_(\"",
    *(
        "  ",
        " ",
        " ",
        "'re",
        "'ll",
        "'ve",
        "'RE",
        "the",
        "ing",
        "123",
        " характер",
        "<think>",
        "<|endoftext|>",
    ),
    *"\x00\x04\x0b\x0c\x1c\x7f\x85\xa0\u2003\u2028\u3000\u200b\ufeff\u0301\u017f\u2163\u2019\u24b6é²½٣中あ😀कि",
]


def reference_ids(data, texts):
    tokenizer = Tokenizer.from_buffer(data)
    tokenizer.encode_special_tokens = True
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def assert_same_ids(encoder, data, texts):
    ids, lengths = encoder.encode(texts)
    ours = [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])]
    assert [text for text, a, b in zip(texts, ours, reference_ids(data, texts), strict=True) if a != b] == []


@cache
def fast_encoder(name):
    data = Path(cached_tokenizer(name)).read_bytes()
    avoid = Encoder(data, None, None, ()).words_to_avoid()
    assert avoid is not None, "the fast path is not in use"
    return Encoder(data, None, None, avoid), data


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, LLAMA_3])
def test_the_fast_path_on_hard_text(name):
    encoder, data = fast_encoder(name)
    rng = random.Random(0)
    tokenizer = Tokenizer.from_buffer(data)
    words = tokenizer.decode_batch([rng.sample(range(tokenizer.get_vocab_size()), 3) for _ in range(4000)])
    short = ["".join(rng.choices(PIECES, k=rng.randint(0, 10))) for _ in range(10_000)]
    long = ["".join(rng.choices([" ", "  ", "\n", "a", "1", ".", "😀"], k=9_000)) for _ in range(5)]
    runs = [piece * count for piece in " \n=a😀" for count in (17, 2399, 2401, 20_000)]
    code = [Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()]
    assert_same_ids(encoder, data, [*words, *short, *long, *runs, *code])


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, LLAMA_3])
def test_every_trusted_character_is_split_alike(name):
    # In this vocabulary a character's bytes merge with any neighbour that is in the same piece.
    spec = json.loads(Path(cached_tokenizer(name)).read_text()) | {"added_tokens": [], "post_processor": None}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [pair for pair in itertools.product("a1.Ġ", alphabet) if pair[1] not in "a1.Ġ"]
    spec["model"]["vocab"] = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    spec["model"]["merges"] = merges
    data = json.dumps(spec).encode()
    trusts = fast.FastEncoder(spec, fast.steps_of(spec), ())._is_trusted
    characters = [each for each in map(chr, range(128, 0xE1000)) if trusts(each)]
    texts = [f"a{each}\n1{each}\n.{each} {each}" for each in characters if not each.isspace()]
    joined = ["\n".join(texts[start : start + 100]) for start in range(0, len(texts), 100)]
    assert len(characters) > 90_000
    assert_same_ids(Encoder(data, None, None, ()), data, joined)


def trained(splitter, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["the rain in Spain\tstays"] * 3, trainer)
    return tokenizer


def test_other_kinds_of_tokenizer_never_take_the_fast_path():
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    crossing = trained(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    crossing.train_from_iterator(["\tx"], trainers.BpeTrainer(show_progress=False))
    crossing.pre_tokenizer = plain  # it has a token that tokie would find across two pieces
    others = [
        trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
        trained(pre_tokenizers.Split(Regex(r"\w+"), "isolated")),
        trained(plain, normalizers.NFKC()),
        crossing,
    ]
    found = [
        Encoder(each.to_str().encode(), None, None, ()).words_to_avoid() for each in [trained(plain), *others]
    ]
    assert found == [(), None, None, None, None]


@pytest.mark.parametrize("fast_from", [0, 10**9])
@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({}, [0], [1]),
        ({"eos": "<s>"}, [0], [0]),
        ({"bos": ""}, [], [1]),
        ({"bos": "</s>", "eos": ""}, [1], []),
    ],
)
def test_exactly_the_configured_markers(tmp_path, monkeypatch, fast_from, options, before, after):
    monkeypatch.setattr(pipeline, "FAST_FROM_BYTES", fast_from)
    tokenizer = trained(pre_tokenizers.ByteLevel(add_prefix_space=False))
    texts = ["the rain </s> in <s> Spain", "", "stays " * 50]
    expected = [before + ids + after for ids in reference_ids(tokenizer.to_str().encode(), texts)]
    assert all(id > 1 for ids in expected for id in ids[1:-1])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert sorted(stored_ids(dataset_of(tmp_path, "out", texts, tokenizer=tmp_path, **options))) == sorted(
        expected
    )


def test_a_vocabulary_over_16_bits(tmp_path):
    data = Path(cached_tokenizer(LLAMA_3)).read_bytes()
    path = dataset_of(
        tmp_path, "out", ["Привет, мир"], tokenizer=cached_tokenizer(LLAMA_3), eos="<|end_of_text|>"
    )
    assert stored_ids(path) == [[*reference_ids(data, ["Привет, мир"])[0], 128001]]


def test_tokenizer_mistakes_say_what_to_do(tmp_path, monkeypatch):
    trained(pre_tokenizers.Whitespace()).save(str(tmp_path / "two.json"))
    (tmp_path / "broken.json").write_text("{}")

    def gated(name, _):
        raise huggingface_hub.errors.GatedRepoError(name, response=mock.MagicMock())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    for options, message in [
        ({"tokenizer": tmp_path / "two.json"}, "--eos TOKEN"),
        ({"tokenizer": tmp_path / "broken.json"}, "not a valid"),
        ({"tokenizer": tmp_path / "absent"}, "found no tokenizer.json"),
        ({"eos": "<eos>"}, "not a token of bytes"),
        ({"tokenizer": "org/gated"}, "huggingface.co/org/gated, then set HF_TOKEN"),
    ]:
        with pytest.raises(BadInput, match=message):
            dataset_of(tmp_path, "out", ["a"], **options)
        assert not (tmp_path / "out").exists()
