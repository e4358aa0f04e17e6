"""The files that go with a model whatever its weights: its tokenizer, its generation settings and its licence.

They are known by their exact names, or because the tokenizer's settings name them. A corpus or a script that lies
beside them is none of them.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch_shim.errors import parsing

Files = Mapping[str, bytes]  # by their names within a folder
TokenIds = int | list[int]  # a model may have several end tokens

GENERATION_CONFIG = "generation_config.json"
TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.model", "spm.model")
_VOCABULARIES = (
    *_SENTENCEPIECE,
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "sentencepiece.bpe.model",
    "tokenizer.model.v1",
    "tokenizer.model.v2",
    "tokenizer.model.v3",
    "tokenizer.model.v7",
    "tekken.json",
    "tiktoken.model",
    "qwen.tiktoken",
    "cl100k_base.tiktoken",
    "spm_char.model",
    "prophetnet.tokenizer",
    "emoji.json",
    "byte_maps.json",
)
_SETTINGS = (_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_MORE_CHAT_TEMPLATES = "additional_chat_templates"  # transformers reads each .jinja file in this folder
_LICENCES = (
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "LICENSE-MODEL",
    "LICENSE-CODE",
    "NOTICE",
    "NOTICE.txt",
    "NOTICE.md",
)
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")  # of a multimodal model's images
MODELS_OWN = (GENERATION_CONFIG, *_LICENCES, *_PROCESSORS)  # the companions that are no part of the tokenizer
# What the tokenizers of Llama and GPT-2 take if their settings name no token.
_USUAL_TOKENS = {"bos_token_id": ("<s>",), "eos_token_id": ("</s>", "<|endoftext|>")}


def tokenizer_names(folder: Path) -> list[str]:
    """The names of the tokenizer's files in `folder`."""
    templates = [file.relative_to(folder).as_posix() for file in (folder / _MORE_CHAT_TEMPLATES).glob("*.jinja")]
    names = {*_VOCABULARIES, *_SETTINGS, *_CHAT_TEMPLATES, *templates, *_named_by_settings(folder)}
    return sorted(name for name in names if (folder / name).is_file())


def read_companions(folder: Path) -> dict[str, bytes]:
    names = [*tokenizer_names(folder), *(name for name in MODELS_OWN if (folder / name).is_file())]
    return {name: (folder / name).read_bytes() for name in names}


def with_tokenizer(companions: Files, folder: Path) -> dict[str, bytes]:
    """A model's companions, with the tokenizer and the generation settings of `folder` in the place of its own.

    Nothing of the old tokenizer stays, because transformers would prefer some old files to the new ones. If the folder
    has no vocabulary, it only changes the settings and the chat template of the old one.
    """
    if not tokenizer_names(folder):
        raise FileNotFoundError(f"tokenizer= takes a folder with a tokenizer's files, and {folder} has none.")
    new = {name: data for name, data in read_companions(folder).items() if name not in (*_LICENCES, *_PROCESSORS)}
    has_vocabulary = any(name in new for name in _VOCABULARIES)
    staying = MODELS_OWN if has_vocabulary else (*MODELS_OWN, *_VOCABULARIES, *_SETTINGS)
    return {name: data for name, data in companions.items() if name in staying} | new


def special_token_ids(files: Files, described: Mapping[str, TokenIds]) -> dict[str, TokenIds]:
    """The ids of a tokenizer's start, end and padding tokens, under the names that config.json has for them.

    Args:
      described: The settings of a model that uses this tokenizer, for the tokens that its own files do not name.
    """
    with parsing("The tokenizer"):
        named = _json(files, "special_tokens_map.json") | _json(files, _TOKENIZER_CONFIG)
        vocabulary = _vocabulary(files)
    ids: dict[str, TokenIds] = {}
    for setting in TOKEN_SETTINGS:
        token = named.get(setting.removesuffix("_id"))
        if isinstance(token, dict):
            token = token.get("content")
        usual = [text for text in _USUAL_TOKENS.get(setting, ()) if text in vocabulary]
        if isinstance(token, str) and token in vocabulary:
            ids[setting] = vocabulary[token]
        elif described.get(setting) is not None:
            ids[setting] = described[setting]
        elif usual and setting.removesuffix("_id") not in named:
            ids[setting] = vocabulary[usual[0]]
    return ids


def _named_by_settings(folder: Path) -> Iterator[str]:
    """Versions of tokenizer.json, and the code of a tokenizer that transformers lacks."""
    file = folder / _TOKENIZER_CONFIG
    if not file.is_file():
        return
    settings = _json({file.name: file.read_bytes()}, file.name)
    with parsing(file):
        names = list(settings.get("fast_tokenizer_files") or ())
        classes = settings.get("auto_map") or ()
        if isinstance(classes, dict):
            classes = classes.get("AutoTokenizer") or ()
        names += [name.partition(".")[0] + ".py" for name in classes if name]
        yield from (name for name in names if Path(name).name == name)


def _json(files: Files, name: str) -> dict:
    """A file that is missing or is no JSON names nothing. It is copied all the same, for transformers to judge."""
    try:
        return dict(json.loads(files[name]))
    except (KeyError, TypeError, ValueError):
        return {}


def _vocabulary(files: Files) -> dict[str, int]:
    """The id of each token, from whichever files the tokenizer has. Later sources are the more specific."""
    ids: dict[str, int] = {}
    for name in _SENTENCEPIECE:
        ids |= {piece: number for number, piece in enumerate(_sentence_pieces(files.get(name, b"")))}
    ids |= _json(files, "vocab.json")
    whole = _json(files, "tokenizer.json")
    tokens = whole.get("model", {}).get("vocab", {})
    if isinstance(tokens, list):  # a unigram model lists its tokens with their scores
        tokens = {token: number for number, (token, _) in enumerate(tokens)}
    ids |= tokens
    ids |= _json(files, "added_tokens.json")
    ids |= {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
    added = _json(files, _TOKENIZER_CONFIG).get("added_tokens_decoder", {})
    return ids | {token["content"]: int(number) for number, token in added.items()}


def _sentence_pieces(model: bytes) -> Iterator[str]:
    """A SentencePiece model is a protocol buffer that starts with its pieces. Each starts with its text."""
    for piece in _leading_fields(model):
        yield next(_leading_fields(piece), b"").decode(errors="replace")


def _leading_fields(message: bytes) -> Iterator[bytes]:
    """The values of a protocol buffer's field 1 at the start of a message. Each has a tag, a length and its bytes."""
    position = 0
    while message[position : position + 1] == b"\x0a":
        length = 0
        for shift in range(0, 35, 7):  # seven bits a byte, lowest first
            position += 1
            length |= (message[position] & 0x7F) << shift
            if message[position] < 0x80:
                break
        yield message[position + 1 : position + 1 + length]
        position += 1 + length
