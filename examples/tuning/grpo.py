"""Teach a chat model by GRPO, in FP8, to answer a sum with its number. PEFT loads OUTPUT/adapter."""

import re

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jax_te as te
import jax_te.nnx as tenn
import torch_shim

ENDED = -1  # fills a row after its end token


def problems(largest):
    """Pairs of a question and its solution. Your own task goes here and into `reward`."""
    return [(f"What is {a} + {b} ?", a + b) for a in range(largest + 1) for b in range(largest + 1)]


def reward(answer, solution):
    """1 if the answer's first number is the solution. Any other number gets a little, to show the way."""
    number = re.search(r"\d+", answer)
    if number is None:
        return 0.0
    return 1.0 if int(number[0]) == solution else 0.1


def prompts_for(questions, tokenizer):
    """Tokens and their mask, all of one length, so that every step runs the same compiled programs."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="np")
    return encoded["input_ids"], encoded["attention_mask"]


def grpo_loss(model, rollouts, prompt_mask, drawn_with, advantages):
    """The clipped objective, and an estimate of the KL from the policy that drew the answers to the one in training."""
    start = prompt_mask.shape[1]
    is_answer = rollouts[:, start:] != ENDED
    log_probs = model.log_probs(rollouts, segment_ids=jnp.concatenate([prompt_mask, is_answer], axis=1))
    log_ratios = (log_probs - drawn_with)[:, start:]
    ratios = jnp.exp(log_ratios)
    gains = jnp.minimum(ratios * advantages[:, None], ratios.clip(0.8, 1.2) * advantages[:, None])
    return -gains.mean(where=is_answer), (ratios - 1 - log_ratios).mean(where=is_answer)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, *batch):
    (_, kl), grads = tenn.value_and_grad(grpo_loss, has_aux=True, wrt=nnx.LoRAParam)(model, *batch)
    optimizer.update(model, grads)
    return kl


def main(argv=None):
    parser = common.parser_for(__doc__, learning_rate=3e-4)
    parser.add_argument("--questions", type=common.positive, default=4, help="in one step")
    parser.add_argument("--group", type=common.positive, default=8, help="answers to each, which are compared")
    parser.add_argument("--new-tokens", type=common.positive, default=8, help="the longest answer")
    parser.add_argument("--largest", type=common.positive, default=9, help="the largest number to add")
    options = parser.parse_args(argv)
    if options.group < 2:
        parser.error("--group must be at least 2, because an answer is judged against the others")
    folder = common.folder_of(options.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    questions, solutions = zip(*problems(options.largest), strict=True)
    prompts, masks = prompts_for(questions, tokenizer)

    model = torch_shim.load_model(folder, recipe=common.RECIPES[options.recipe])
    tenn.add_lora(model, rank=16, rngs=nnx.Rngs(0))
    adamw = optax.chain(optax.clip_by_global_norm(1), te.adamw(options.learning_rate))
    optimizer = nnx.Optimizer(model, adamw, wrt=nnx.LoRAParam)

    def take_step(step):
        chosen = np.random.default_rng(step).integers(len(prompts), size=options.questions).repeat(options.group)
        sampling = {"temperature": 1.0, "key": jax.random.key(step), "pad_token": ENDED, "return_log_probs": True}
        rollouts, drawn_with = model.generate(
            prompts[chosen], options.new_tokens, prompt_mask=masks[chosen], **sampling
        )
        new_tokens = np.asarray(rollouts)[:, prompts.shape[1] :]
        answers = [tokenizer.decode(row[row != ENDED], skip_special_tokens=True) for row in new_tokens]
        rewards = np.array([reward(answer, solutions[index]) for answer, index in zip(answers, chosen, strict=True)])
        groups = rewards.reshape(options.questions, options.group)
        advantages = (groups - groups.mean(axis=1, keepdims=True)) / (groups.std(axis=1, keepdims=True) + 1e-4)
        kl = train_step(model, optimizer, rollouts, masks[chosen], drawn_with, advantages.ravel())
        return {"reward": rewards.mean(), "kl": kl}

    history = common.train(take_step, options, common.without_base(model), optimizer)
    torch_shim.save_adapter(model, options.output / "adapter", base_model=options.model, overwrite=True)
    return history


if __name__ == "__main__":
    main()
