"""From conversations to packed rows of tokens, of which only the assistant's count."""

import builtins
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import positive


class Rows(NamedTuple):
    """Three arrays `[..., length]`. `segment_ids` number the conversations of a row from 1, and are 0 on padding."""

    tokens: np.ndarray
    segment_ids: np.ndarray
    is_answer: np.ndarray


def add_options(parser):
    parser.add_argument("--data", type=Path, help='JSON lines with "messages"; without it, questions about Python')
    parser.add_argument("--length", type=positive, default=256, help="tokens in a row; a longer conversation is cut")
    parser.add_argument("--batch", type=positive, default=2, help="rows in one pass")


def read(file):
    """Each conversation's messages. `datasets.Dataset.to_json` writes such a file."""
    if file is not None:
        with file.open(encoding="utf-8-sig") as lines:
            return [json.loads(line)["messages"] for line in lines if line.strip()]
    manual = {name: item.__doc__ for name, item in vars(builtins).items() if callable(item) and item.__doc__}
    return [
        [{"role": "user", "content": f"What is {name} in Python?"}, {"role": "assistant", "content": text[:200]}]
        for name, text in manual.items()
    ]


def sequences_of(messages, tokenizer):
    """Pairs of tokens and `is_answer`: one, unless the chat template rewrites earlier turns, as Qwen3's does."""
    text, tokens, is_answer = "", [], []
    for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:turn], tokenize=False, add_generation_prompt=True)
        answered = tokenizer.apply_chat_template(messages[: turn + 1], tokenize=False)
        if not answered.startswith(prompt):
            raise ValueError("This chat template starts an answer differently when it generates. Set another one.")
        if not prompt.startswith(text):
            yield tokens, is_answer
            text, tokens, is_answer = "", [], []
        for piece, counts in ((prompt[len(text) :], False), (answered[len(prompt) :], True)):
            new = tokenizer.encode(piece, add_special_tokens=False)
            tokens += new
            is_answer += [counts] * len(new)
        text = answered
    yield tokens, is_answer


def pack(conversations, tokenizer, length):
    """Each sequence goes into the last row if it fits, and else starts the next. One with no answer is left out."""
    rows = []
    used = length
    for messages in conversations:
        for tokens, is_answer in sequences_of(messages, tokenizer):
            if not any(is_answer[:length]):
                continue
            count = min(len(tokens), length)
            if used + count > length:
                rows.append(Rows(*np.zeros((3, length), np.int32)))
                used = 0
            row, place = rows[-1], slice(used, used + count)
            row.tokens[place] = tokens[:count]
            row.segment_ids[place] = row.segment_ids.max() + 1
            row.is_answer[place] = is_answer[:count]
            used += count
    if not rows:
        raise ValueError(f"No conversation has an answer within {length} tokens. Raise --length, or give more data.")
    return Rows(*np.stack(rows, axis=1))


def load(options, tokenizer):
    """The rows to train on, and those of the twentieth of the conversations that is held out."""
    conversations = read(options.data)
    np.random.default_rng(0).shuffle(conversations)
    held_out = len(conversations) // 20 + 1
    return [pack(part, tokenizer, options.length) for part in (conversations[held_out:], conversations[:held_out])]


def batch_for(step, rows, *shape):
    """The `[*shape, length]` rows of this step. Each epoch visits all rows, in an order of its own."""
    size, count = np.prod(shape), len(rows.tokens)
    epochs, places = np.divmod(step * size + np.arange(size), count)
    orders = {epoch: np.random.default_rng(epoch).permutation(count) for epoch in set(epochs)}
    chosen = np.reshape([orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)], shape)
    return Rows(*(array[chosen] for array in rows))


def loss_of(model, rows, reduction="mean"):
    return model.loss(rows.tokens, segment_ids=rows.segment_ids, weights=rows.is_answer, reduction=reduction)


def evaluate(model, rows, batch):
    """The mean loss of all answers' tokens. Rows of padding fill the last batch up, so that there is one shape."""
    filled = np.pad(rows, ((0, 0), (0, -len(rows.tokens) % batch), (0, 0)))
    batches = np.split(filled, filled.shape[1] // batch, axis=1)
    return sum(float(loss_of(model, Rows(*each), "sum")) for each in batches) / rows.is_answer.sum()
