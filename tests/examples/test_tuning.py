"""The scripts of examples/tuning, on a model of one layer whose tokens are words."""

import importlib
import json
import re

import numpy as np
import pytest

import torch_shim
from tests.examples.test_examples import EXAMPLES
from tests.helpers import assert_close, exhaustive
from tests.nnx.models.tiny import tiny

pytestmark = exhaustive  # importing transformers takes seconds
WORDS = ["<end>", "user", "assistant", "What", "is", "+", "?", *map(str, range(9))]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("tuning") / "base"
    torch_shim.save_model(tiny(vocab_size=len(WORDS), num_layers=1), folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    lines = [json.dumps({"messages": chat(f"What is {n % 9} ?", f"{n % 9} {n % 9}")}) for n in range(45)]
    (folder.parent / "chats.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "tuning")
    return importlib.import_module


def tokenizer_of(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def on_chats(folder):
    data = folder.parent / "chats.jsonl"
    return ["--model", str(folder), "--data", str(data), "--length", "24", "--learning-rate", "0.01"]


def held_out_losses(capsys):
    return map(float, re.findall(r"held-out loss (\S+) -> (\S+)", capsys.readouterr().out)[-1])


def test_packing_counts_only_answers_and_keeps_conversations_apart(script, folder):
    conversations = [chat("1", "2", "3", "4"), chat("5"), chat("6", "7"), chat("8", "8 " * 20)]
    rows = script("chats").pack(conversations, tokenizer_of(folder), 19)
    answers = [[WORDS[token] for token in tokens[counts == 1]] for tokens, _, counts in zip(*rows, strict=True)]
    assert answers == [["2", "<end>", "4", "<end>", "7", "<end>"], ["8"] * 15]
    assert rows.segment_ids.tolist() == [[1] * 12 + [2] * 6 + [0], [1] * 19]


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each_answer(script, folder):
    tokenizer = tokenizer_of(folder)
    shortened = "message.content if loop.last or message.role == 'user' else '?'"
    tokenizer.chat_template = TEMPLATE.replace("message.content", shortened)
    sequences = script("chats").sequences_of(chat("1", "2", "3", "4"), tokenizer)
    assert [" ".join(WORDS[token] for token in tokens) for tokens, _ in sequences] == [
        "user 1 <end> assistant 2 <end>",
        "user 1 <end> assistant ? <end> user 3 <end> assistant 4 <end>",
    ]


def test_supervised_tuning_learns_and_saves_a_model(script, folder, tmp_path, capsys):
    script("supervised").main([str(tmp_path), "--steps", "12", *on_chats(folder)])
    before, after = held_out_losses(capsys)
    assert after < 0.7 * before
    assert {"tokenizer.json", "model.safetensors"} <= {file.name for file in (tmp_path / "model").iterdir()}


def test_lora_resumes_and_ends_in_a_folder_that_peft_loads(script, folder, tmp_path, capsys):
    torch = pytest.importorskip("torch")
    peft = pytest.importorskip("peft")

    def run(name, steps):
        return script("lora").main([str(tmp_path / name), "--steps", str(steps), *on_chats(folder)])

    whole = run("whole", 12)
    before, after = held_out_losses(capsys)
    assert after < 0.7 * before
    assert run("parts", 5) + run("parts", 12) == whole
    tokens = np.arange(12)[None]
    ours = torch_shim.load_model(folder)
    torch_shim.load_adapter(ours, tmp_path / "parts" / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "parts" / "adapter")
    assert_close(ours(tokens), theirs(torch.tensor(tokens)).logits.detach().numpy(), 1e-5)


def test_grpo_raises_the_reward(script, folder, tmp_path):
    options = ["--model", str(folder), "--largest", "1", "--new-tokens", "2", "--learning-rate", "0.005"]
    history = script("grpo").main([str(tmp_path), "--steps", "30", "--group", "16", *options])
    rewards = [figures["reward"] for figures in history]
    assert np.mean(rewards[:5]) < 0.2 and np.mean(rewards[-12:]) > 0.35
    assert max(figures["kl"] for figures in history) < 1e-3
