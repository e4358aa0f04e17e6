# Load SmolLM2, fine-tune it in FP8, generate, and save it for transformers. First: pip install tokenizers
import flax.nnx as nnx, huggingface_hub, jax_te as te, jax_te.nnx as tenn, numpy as np, tokenizers, torch_shim
folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M")
model = torch_shim.load_model(folder, recipe=te.Float8CurrentScaling())
optimizer = nnx.Optimizer(model, te.adamw(3e-4, state="compact"), wrt=nnx.Param)
tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
tokens = np.array([tokenizer.encode("FP8 is a number format with eight bits, and JAX can train in it.").ids])
@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, tokens):
    loss, grads = tenn.value_and_grad(lambda model: model.loss(tokens))(model)
    optimizer.update(model, grads)
    return loss
print([float(step(model, optimizer, tokens)) for _ in range(5)])
print(tokenizer.decode(model.generate(tokens[:, :4], max_new_tokens=14)[0].tolist()))
torch_shim.save_model(model, "tuned", overwrite=True)
