"""The rivals' whole AdamW steps, with a tied embedding, tuned as their users tune them. Each gives a function."""

import itertools

import torch
import torch.nn.functional as F


def _batches(shape):
    tokens = torch.as_tensor(shape.batches(), device="cuda").long()
    return itertools.cycle(zip(tokens[..., :-1].contiguous(), tokens[..., 1:].contiguous(), strict=True))


def te_step(shape, fp8_head, recipe="DelayedScaling"):
    """TE's layers, fused cross-entropy and FusedAdam. A float32 master is the bfloat16 parameter and its remainder."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    recipe, bf16 = getattr(recipes, recipe)(), dict(params_dtype=torch.bfloat16)
    options = dict(
        num_gqa_groups=shape.kv_heads, kv_channels=shape.head_dim, normalization="RMSNorm", activation="swiglu",
        bias=False, hidden_dropout=0.0, attention_dropout=0.0, fuse_qkv_params=True, attn_input_format="bshd",
        qk_norm_type="RMSNorm" if shape.qk_norm else None, qk_norm_before_rope=shape.qk_norm,
    )  # fmt: skip
    layers = [te.TransformerLayer(shape.hidden, shape.ffn, shape.heads, **options, **bf16) for _ in range(shape.layers)]
    head = te.LayerNormLinear(shape.hidden, shape.vocab, normalization="RMSNorm", bias=False, **bf16)
    parameters = list(torch.nn.ModuleList([*layers, head]).bfloat16().parameters())
    angles, batches = te.RotaryPositionEmbedding(shape.head_dim)(shape.seq).cuda(), _batches(shape)
    masters = dict(master_weights=True, store_param_remainders=True)
    optimizer = te.optimizers.FusedAdam(parameters, 1e-4, weight_decay=1e-4, **masters)

    def step():
        x, y = next(batches)
        h = F.embedding(x, head.weight)
        with te.autocast(recipe=recipe):
            for layer in layers:
                h = layer(h, rotary_pos_emb=angles)
            logits = head(h) if fp8_head else None
        loss = te.parallel_cross_entropy(logits if fp8_head else head(h), y).mean()
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class Block(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, hidden, width = shape, shape.hidden, shape.head_dim
        self.norm1, self.norm2 = torch.nn.RMSNorm(hidden), torch.nn.RMSNorm(hidden)
        self.q_norm, self.k_norm = (torch.nn.RMSNorm(width) if shape.qk_norm else torch.nn.Identity() for _ in "qk")
        self.qkv = torch.nn.Linear(hidden, (shape.heads + 2 * shape.kv_heads) * width, bias=False)
        self.out = torch.nn.Linear(shape.heads * width, hidden, bias=False)
        self.up = torch.nn.Linear(hidden, 2 * shape.ffn, bias=False)
        self.down = torch.nn.Linear(shape.ffn, hidden, bias=False)

    def forward(self, h, cos, sin):
        def rotate(x):
            a, b = x.float().chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16().transpose(1, 2)

        heads = self.qkv(self.norm1(h).bfloat16()).unflatten(-1, (-1, self.shape.head_dim))
        q, k, v = heads.split([self.shape.heads, self.shape.kv_heads, self.shape.kv_heads], 2)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            q, k, v = rotate(self.q_norm(q)), rotate(self.k_norm(k)), v.transpose(1, 2)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h = h + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norm2(h).bfloat16()).chunk(2, -1)
        return h + self.down(F.silu(gate) * up)


class Head(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm, self.table = torch.nn.RMSNorm(shape.hidden), torch.nn.Linear(shape.hidden, shape.vocab, bias=False)

    def forward(self, h, labels):
        return F.cross_entropy(self.table(self.norm(h).bfloat16()).flatten(0, 1).float(), labels.flatten())


def torchao_step(shape, fp8_head):
    """torchao's tensor-wise FP8, compiled block by block and with the loss; float32 parameters and fused AdamW."""
    from torchao.float8 import convert_to_float8_training

    with torch.device("cuda"):
        layers, head = torch.nn.ModuleList(Block(shape) for _ in range(shape.layers)), Head(shape)
        half = shape.head_dim // 2
        angles = torch.arange(shape.seq)[:, None, None] * 10000.0 ** (-torch.arange(half) / half)
    model = torch.nn.ModuleList([*layers, head])
    convert_to_float8_training(model if fp8_head else layers)
    for part in model:
        part.compile()
    cos, sin, batches = angles.cos(), angles.sin(), _batches(shape)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step():
        x, y = next(batches)
        with torch.autocast("cuda", torch.bfloat16):
            h = F.embedding(x, head.table.weight).bfloat16()
            for layer in layers:
                h = layer(h, cos, sin)
            loss = head(h, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
