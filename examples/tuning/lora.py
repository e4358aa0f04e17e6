"""Train LoRA adapters for a chat model in FP8, on packed conversations. PEFT loads OUTPUT/adapter."""

import chats
import common
from flax import nnx
from transformers import AutoTokenizer

import jax_te as te
import jax_te.nnx as tenn
import torch_shim


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, rows):
    loss, grads = tenn.value_and_grad(chats.loss_of, wrt=nnx.LoRAParam)(model, rows)
    optimizer.update(model, grads)
    return loss


def main(argv=None):
    parser = common.parser_for(__doc__, learning_rate=5e-4)
    chats.add_options(parser)
    parser.add_argument("--rank", type=common.positive, default=16, help="of each adapter")
    parser.add_argument("--targets", nargs="+", help="projections, such as q_proj v_proj; without it, all")
    parser.add_argument("--base", choices=["fp8", "nvfp4"], default="fp8", help="how the frozen weights are stored")
    parser.add_argument("--remat", action="store_true", help="keep only each layer's input for the backward pass")
    options = parser.parse_args(argv)
    folder = common.folder_of(options.model)
    training, held_out = chats.load(options, AutoTokenizer.from_pretrained(folder))

    recipe = common.RECIPES[options.recipe]
    storage = None if recipe is None else options.base
    model = torch_shim.load_model(folder, recipe=recipe, freeze_weights=storage, remat=options.remat)
    tenn.add_lora(model, options.rank, options.targets, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, te.adamw(options.learning_rate), wrt=nnx.LoRAParam)
    before = chats.evaluate(model, held_out, options.batch)

    def take_step(step):
        return {"loss": train_step(model, optimizer, chats.batch_for(step, training, options.batch))}

    history = common.train(take_step, options, common.without_base(model), optimizer)
    print(f"held-out loss {before:.3f} -> {chats.evaluate(model, held_out, options.batch):.3f}")
    torch_shim.save_adapter(model, options.output / "adapter", base_model=options.model, overwrite=True)
    return history


if __name__ == "__main__":
    main()
