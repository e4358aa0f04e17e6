"""Tune all weights of a chat model in FP8, on packed conversations. transformers loads OUTPUT/model."""

import chats
import common
import optax
from flax import nnx
from transformers import AutoTokenizer

import jax_te as te
import jax_te.nnx as tenn
import torch_shim


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, microbatches):
    # Each microbatch weighs as much as it has labels, so the gradient is that of one large batch.
    gradient = tenn.microbatch_value_and_grad(chats.loss_of, weigh=lambda rows: rows.is_answer.sum())
    loss, grads = gradient(model, microbatches)
    optimizer.update(model, grads)
    return loss


def main(argv=None):
    parser = common.parser_for(__doc__, learning_rate=5e-5)
    chats.add_options(parser)
    parser.add_argument("--accumulate", type=common.positive, default=2, help="passes in one step")
    parser.add_argument("--warmup", type=common.positive, default=10, help="steps over which the rate rises")
    options = parser.parse_args(argv)
    folder = common.folder_of(options.model)
    training, held_out = chats.load(options, AutoTokenizer.from_pretrained(folder))

    model = torch_shim.load_model(folder, recipe=common.RECIPES[options.recipe])
    rate = optax.linear_schedule(options.learning_rate / options.warmup, options.learning_rate, options.warmup)
    adamw = optax.chain(optax.clip_by_global_norm(1), te.adamw(rate, mask=tenn.decay_mask))
    optimizer = nnx.Optimizer(model, adamw, wrt=nnx.Param)
    before = chats.evaluate(model, held_out, options.batch)

    def take_step(step):
        microbatches = chats.batch_for(step, training, options.accumulate, options.batch)
        return {"loss": train_step(model, optimizer, microbatches)}

    history = common.train(take_step, options, model, optimizer)
    print(f"held-out loss {before:.3f} -> {chats.evaluate(model, held_out, options.batch):.3f}")
    torch_shim.save_model(model, options.output / "model", overwrite=True)
    return history


if __name__ == "__main__":
    main()
