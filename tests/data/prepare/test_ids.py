"""Ids are those of `tokenizers`, whichever library makes them."""

import itertools
import json
import random
import sysconfig
import unicodedata
from functools import cache
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from forge_ray.data.prepare import pipeline
from forge_ray.data.prepare.encoding import encoder, fast, pieces
from forge_ray.data.prepare.encoding.encoder import Encoder, Shortcuts
from forge_ray.errors import BadInput
from tests.support.datasets import GPT2, SMOLLM2, cached_tokenizer, dataset_of, stored_ids

LLAMA_3 = "HuggingFaceTB/SmolLM3-3B"  # Llama 3's vocabulary and rules, and not gated
NEOX, T5 = "EleutherAI/pythia-70m", "google-t5/t5-small"
QWEN = "Llama 3's vocabulary with Qwen's rules"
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
        *("<s>", "</s>", "▁", "e\u0301", "=\u0338", "\u212b", " " * 7),
    ),
    *"\x00\x04\x0b\x0c\x1c\x7f\x85\xa0\u2003\u2028\u3000\u200b\ufeff\u0301\u017f\u2163\u2019\u24b6é²½٣中あ😀कि",
]


def reference_ids(data, texts, keep=False):
    tokenizer = Tokenizer.from_buffer(data)
    tokenizer.encode_special_tokens = not keep
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def assert_same_ids(tested, data, texts, keep=False):
    ids, lengths = tested.encode(texts)
    ours = [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])]
    assert [
        text for text, a, b in zip(texts, ours, reference_ids(data, texts, keep), strict=True) if a != b
    ] == []


def stdlib_text(name):
    return Path(sysconfig.get_path("stdlib"), name).read_text()


def spec_of(name):
    spec = json.loads(Path(cached_tokenizer(LLAMA_3 if name == QWEN else name)).read_text())
    if name == QWEN:
        spec["normalizer"], spec["model"]["ignore_merges"] = {"type": "NFC"}, False
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = fast.QWEN_RULE
    return spec


def encoder_of(data, keep=False, **shortcuts):
    return Encoder(data, None, None, keep, Shortcuts(**shortcuts))


def hard_texts(data, count):
    rng, tokenizer = random.Random(0), Tokenizer.from_buffer(data)
    words = tokenizer.decode_batch(
        [rng.sample(range(tokenizer.get_vocab_size()), 3) for _ in range(count // 3)]
    )
    short = ["".join(rng.choices(PIECES, k=rng.randint(0, 10))) for _ in range(count)]
    long = ["".join(rng.choices([" ", "  ", "\n", "a", "1", ".", "😀"], k=9_000)) for _ in range(3)]
    short += ["".join(rng.choices([*"\t\t\t\n\r a1}*'s", "é", "—"], k=12)) for _ in range(count // 3)]
    runs = [piece * count for piece in " \n=a😀" for count in (17, 2399, 2401, 12_000)]
    texts = [*words, *short, *long, *runs, stdlib_text("argparse.py")]
    return [text.replace("</s>", "") for text in texts] if tokenizer.token_to_id("<extra_id_0>") else texts


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, LLAMA_3, QWEN, NEOX, T5])
def test_the_fast_path_on_hard_text(name):
    data = json.dumps(spec_of(name)).encode()
    avoid = encoder_of(data, avoid=()).words_to_avoid()
    assert avoid is not None, "tokie is not in use"
    texts = hard_texts(data, 10_000)
    assert_same_ids(encoder_of(data, pieces=True, avoid=avoid), data, texts)
    assert_same_ids(encoder_of(data, True, pieces=True, avoid=avoid), data, texts[3000:4000], True)


@cache
def sentence_piece_model():
    """BPE over whole texts that falls back to bytes, as Llama 2's and Mistral's is."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    stand_ins = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<unk>", "<s>", "</s>", *stand_ins], show_progress=False
    )
    lines = [*stdlib_text("textwrap.py").splitlines(), *["é中あ характер 中あ"] * 20]
    tokenizer.train_from_iterator([f" {line}".replace(" ", "▁") for line in lines], trainer)
    spec = json.loads(tokenizer.to_str())
    return json.dumps(spec | {"added_tokens": spec["added_tokens"][:3]})


def sentence_piece(style):
    if style == "unigram":
        return json.dumps(spec_of(T5)).encode()
    tokenizer, marks = Tokenizer.from_str(sentence_piece_model()), normalizers.Replace(" ", "▁")
    tokenizer.add_tokens(["<think>"])
    if style in ("prepend", "replace"):
        steps = [normalizers.Prepend("▁"), marks]
        tokenizer.normalizer = normalizers.Sequence(steps) if style == "prepend" else marks
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=style == "always")
    return tokenizer.to_str().encode()


@pytest.mark.parametrize("style", ["prepend", "replace", "first", "always", "never", "unigram"])
def test_sentence_piece_kinds_encode_each_piece_once(style, monkeypatch):
    data = sentence_piece(style)
    for keep in (False, True):
        assert_same_ids(encoder_of(data, keep, pieces=True), data, hard_texts(data, 2000), keep)
    given = []
    for name in ("_by_tokenizers", "_by_model"):
        real = getattr(encoder, name)
        monkeypatch.setattr(
            encoder, name, lambda each, texts, real=real: given.extend(texts) or real(each, texts)
        )
    encoder_of(data, pieces=True).encode(["the rain in Spain, " * 1000])
    assert 0 < sum(map(len, given)) < 100


def test_a_unigram_model_does_not_find_a_special_token_in_text(tmp_path):
    tokenizer = Tokenizer.from_file(cached_tokenizer(T5))
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(tmp_path / "t.json"))
    (ids,) = stored_ids(dataset_of(tmp_path, "out", ["<think> a </s> b"], tokenizer=tmp_path / "t.json"))
    assert (ids[0], ids.index(1)) == (tokenizer.token_to_id("<think>"), len(ids) - 1)


def test_a_full_cache_of_pieces_starts_again(monkeypatch):
    monkeypatch.setattr(pieces, "CACHE_BYTES", 1000)
    data = sentence_piece("prepend")
    cramped = encoder_of(data, pieces=True)
    for text in stdlib_text("bisect.py").split("def"):
        assert_same_ids(cramped, data, [text, "", text])


def test_a_fast_path_that_differs_on_the_corpus_is_not_used(tmp_path, monkeypatch):
    real = fast.FastEncoder.encode
    monkeypatch.setattr(pipeline, "FAST_FROM_BYTES", 0)
    monkeypatch.setattr(
        fast.FastEncoder, "encode", lambda self, texts: real(self, [t.replace("in Spain", "") for t in texts])
    )
    tokenizer, said = trained(pre_tokenizers.ByteLevel(add_prefix_space=False)), []
    tokenizer.save(str(tmp_path / "t.json"))
    path = dataset_of(
        tmp_path, "out", ["rain in Spain"], tokenizer=tmp_path / "t.json", eos="", say=said.append
    )
    assert stored_ids(path) == [tokenizer.encode("rain in Spain").ids]
    assert ["other ids" in line for line in said] == [True]


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, LLAMA_3, QWEN])
def test_every_trusted_character_is_split_alike(name):
    # In this vocabulary a character's bytes merge with any neighbour that is in the same piece.
    spec = spec_of(name) | {"added_tokens": [], "post_processor": None}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [pair for pair in itertools.product("a1.Ġ", alphabet) if pair[1] not in "a1.Ġ"]
    spec["model"]["vocab"] = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    spec["model"]["merges"] = merges
    data = json.dumps(spec).encode()
    trusts = fast.FastEncoder(spec, fast.steps_of(spec), [], ())._is_trusted
    characters = [each for each in map(chr, range(128, 0xE1000)) if trusts(each)]
    if spec["normalizer"]:  # or most texts would not reach tokie
        characters = [each for each in characters if unicodedata.is_normalized("NFC", f"a{each}")]
    texts = [f"a{each}\n1{each}\n.{each} {each}" for each in characters if not each.isspace()]
    joined = ["\n".join(texts[start : start + 100]) for start in range(0, len(texts), 100)]
    assert len(characters) > 90_000
    assert_same_ids(encoder_of(data, avoid=()), data, joined)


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
        encoder_of(each.to_str().encode(), avoid=()).words_to_avoid() for each in [trained(plain), *others]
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
