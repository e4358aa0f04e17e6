"""The rivals in PyTorch: Transformer Engine's own side, and the bare FP8 products as a floor."""

from functools import partial

from benchmarks.workloads import BATCH, FFN, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, SEQ, SMALL, Contender, shapes

RECIPES = {"delayed": "DelayedScaling", "current": "Float8CurrentScaling", "block": "Float8BlockScaling"}


def model_for(workload):
    import torch
    import transformer_engine.pytorch as te

    llama = dict(normalization="RMSNorm", activation="swiglu", bias=False, params_dtype=torch.bfloat16)
    layer = dict(hidden_dropout=0.0, attention_dropout=0.0, fuse_qkv_params=True, attn_input_format="bshd")
    if workload == "linear":
        return te.Linear(HIDDEN, FFN, bias=False, params_dtype=torch.bfloat16), {}
    if workload == "mlp":
        return te.LayerNormMLP(HIDDEN, FFN, **llama), {}
    if workload == "layer":
        model = te.TransformerLayer(HIDDEN, FFN, HEADS, num_gqa_groups=KV_HEADS, **llama, **layer)
        return model, {"rotary_pos_emb": te.RotaryPositionEmbedding(HEAD_DIM)(SEQ).cuda()}
    sizes = SMALL["hidden"], SMALL["ffn"], SMALL["heads"]
    layers = [te.TransformerLayer(*sizes, params_dtype=torch.bfloat16, **layer) for _ in range(SMALL["layers"])]
    return torch.nn.Sequential(*layers), {}


def contender(workload, recipe):
    import torch
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes
    from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention as attention

    model, kwargs = model_for(workload)
    recipe = getattr(recipes, RECIPES[recipe])()
    x, dy = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes(workload))
    x, dy = x.requires_grad_(), dy * 0.01
    if workload == "small":
        model = te.make_graphed_callables(model, (x,), enabled=True, recipe=recipe, allow_unused_input=True)
    leaves = [x, *model.parameters()]

    def step():
        for leaf in leaves:
            leaf.grad = None
        with te.autocast(recipe=recipe):
            y = model(x, **kwargs)
        y.backward(dy)

    step()
    if workload in ("layer", "small") and not attention._attention_backends["use_fused_attention"]:
        raise RuntimeError("TE's attention is not fused, so the comparison would be unfair; source te-env.sh")
    return Contender(step, lambda _: torch.cuda.synchronize())


def floor(workload):
    """The workload's FP8 products alone, at TE's accumulation settings, on operands quantized beforehand."""
    import torch

    def draw(*shape):
        return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 64).to(torch.float8_e4m3fn)

    mlp, attention = [(HIDDEN, 2 * FFN), (FFN, HIDDEN)], [(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM), (HIDDEN, HIDDEN)]
    sizes = {"linear": [(HIDDEN, FFN)], "mlp": mlp, "layer": attention + mlp}[workload]
    tokens, one = BATCH * SEQ, torch.ones((), device="cuda")
    products = [shape for k, n in sizes for shape in ((tokens, n, k), (tokens, k, n), (n, k, tokens))]
    pairs = [(draw(m, k), draw(n, k).T) for m, n, k in products]
    multiply = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return Contender(
        lambda: [multiply(a, b, use_fast_accum=index % 3 == 0) for index, (a, b) in enumerate(pairs)],
        lambda _: torch.cuda.synchronize(),
    )


def builders(workload):
    if workload == "small":
        return {"TE PyTorch delayed, graphed": partial(contender, workload, "delayed")}
    found = {f"TE PyTorch {recipe}": partial(contender, workload, recipe) for recipe in RECIPES}
    return found | {"Bare FP8 products": partial(floor, workload)}
