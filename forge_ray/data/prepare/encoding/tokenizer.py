"""Finds the tokenizer that the user named, and its markers."""

from collections.abc import Callable
from pathlib import Path

import orjson
from tokenizers import Tokenizer

from forge_ray.data.manifest import TOKENIZER
from forge_ray.data.vocabulary import BYTES, TokenizerInfo, bytes_tokenizer, vocabulary_fingerprint
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

Files = Callable[[str], bytes | None]  # a file that came with the tokenizer, by name


def load_tokenizer(name: str, bos: str | None, eos: str | None) -> TokenizerInfo:
    """A marker left as None is the tokenizer's own, and "" is none."""
    data, files = _find(name)
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except ValueError as error:
        raise BadInput(f"--tokenizer {name} is not a valid {TOKENIZER}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def marker(option: str, token: str) -> int | None:
        if token and tokenizer.token_to_id(token) is None:
            specials = [each.content for each in tokenizer.get_added_tokens_decoder().values()]
            raise BadInput(f"{option} {token!r} is not a token of {name}. It has {specials[:6]}, and more.")
        return tokenizer.token_to_id(token) if token else None

    sample = tokenizer.encode("a")
    added = sample.special_tokens_mask or [0]
    own_bos, own_eos = (sample.tokens[end] if added[end] else "" for end in (0, -1))
    if eos is None:
        eos = _declared_eos(files, tokenizer) or own_eos or _only_special(tokenizer)
        if not eos:
            raise BadInput(f"{name} does not say which token ends a document. Name it with --eos TOKEN.")
    return TokenizerInfo(
        name=name,
        fingerprint=vocabulary_fingerprint(data),
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        bos=marker("--bos", own_bos if bos is None else bos),
        eos=marker("--eos", eos),
        read_json=lambda: data,
    )


def _declared_eos(files: Files, tokenizer: Tokenizer) -> str | None:
    for file in ("tokenizer_config.json", "config.json"):
        try:
            config = orjson.loads(files(file) or b"{}")
        except orjson.JSONDecodeError as error:
            raise BadInput(
                f"The tokenizer's {file} is not valid JSON ({error}). Fix it, or give --eos."
            ) from None
        match config:
            case {"eos_token": str(token) | {"content": str(token)}}:
                return token
            case {"eos_token_id": int(index) | [int(index), *_]}:
                return tokenizer.id_to_token(index)
    return None


def _only_special(tokenizer: Tokenizer) -> str | None:
    specials = [each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special]
    return specials[0] if len(specials) == 1 else None


def _find(name: str) -> tuple[bytes, Files]:
    if name == BYTES:
        return bytes_tokenizer().read_json(), lambda _: None
    file = TOKENIZER
    if "://" in name or name.startswith(("/", ".", "~")) or name.endswith(".json") or Path(name).exists():
        location = Folder(name).uri
        if name.lower().endswith(".json"):
            location, file = location.rsplit("/", 1)
        files = _folder_files(Folder(location or "/"))
    else:
        files = _hub_files(name)
    if (data := files(file)) is None:
        raise BadInput(
            f"--tokenizer {name}: found no {file}. Give a Hugging Face name, a folder that holds "
            f"{TOKENIZER}, or that file. (A Hub name needs the network, or a copy in the cache.)"
        )
    return data, files


def _folder_files(folder: Folder) -> Files:
    return lambda file: folder.read(file) if folder.exists(file) else None


def _hub_files(name: str) -> Files:
    from huggingface_hub import errors, hf_hub_download

    def read(file: str) -> bytes | None:
        try:
            return Path(hf_hub_download(name, file)).read_bytes()
        except errors.GatedRepoError:
            raise BadInput(
                f"{name} is gated. Ask for access at https://huggingface.co/{name}, then set HF_TOKEN "
                "(or run `hf auth login`) where this command runs."
            ) from None
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
            return None

    return read
