"""Qwen3's and DeepSeek's models with experts, put together from TE PyTorch's parts as Megatron's fused path does."""

import functools
import types

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.permutation import moe_permute_and_pad_with_probs
from transformer_engine.pytorch.router import fused_topk_with_score_function

INIT_STD = 0.02
PRODUCT = dict(
    bias=False, params_dtype=torch.bfloat16, init_method=functools.partial(torch.nn.init.normal_, std=INIT_STD)
)
NORMED = dict(PRODUCT, normalization="RMSNorm")
FP8_ROWS = 16  # TE takes an expert's rows in multiples of this


@torch.compile(dynamic=False)
def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@torch.compile(dynamic=False)
def gated_swiglu(rows, gates):
    gate, up = rows.float().chunk(2, -1)
    return (F.silu(gate) * up * gates[:, None]).bfloat16()


@torch.compile(dynamic=False)
def latent_heads(queries, keys_and_values, shared_key, angles, value_channels):
    """The queries, keys and values of latent attention. RoPE turns the last channels, which all keys share."""

    def rotate(x):
        first, second = x.float().chunk(2, -1)
        cos, sin = angles
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).bfloat16()

    unturned = queries.shape[-1] - shared_key.shape[-1]
    keys, values = keys_and_values.split([unturned, value_channels], -1)
    queries = torch.cat([queries[..., :unturned], rotate(queries[..., unturned:])], -1)
    keys = torch.cat([keys, rotate(shared_key[:, :, None]).expand(*keys.shape[:-1], -1)], -1)
    return queries, keys, values.contiguous()


class QwenAttention(torch.nn.Module):
    def __init__(self, config, seq):
        super().__init__()
        self.attention = te.MultiheadAttention(
            config.hidden_size, config.num_attention_heads, config.head_dim, attention_dropout=0.0,
            num_gqa_groups=config.num_key_value_heads, input_layernorm=True, fuse_qkv_params=True, qkv_format="bshd",
            qk_norm_type="RMSNorm", qk_norm_before_rope=True, **NORMED,
        )  # fmt: skip
        self.angles = te.RotaryPositionEmbedding(config.head_dim)(seq).cuda()

    def forward(self, x):
        return self.attention(x, rotary_pos_emb=self.angles)


class LatentAttention(torch.nn.Module):
    def __init__(self, config, seq):
        super().__init__()
        self.heads, self.value_channels = config.num_attention_heads, config.v_head_dim
        key_channels = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.widths = [self.heads * key_channels, config.kv_lora_rank, config.qk_rope_head_dim]
        self.down = te.LayerNormLinear(config.hidden_size, sum(self.widths), **NORMED)
        up_width = self.heads * (config.qk_nope_head_dim + config.v_head_dim)
        self.up = te.LayerNormLinear(config.kv_lora_rank, up_width, **NORMED)
        self.attention = te.DotProductAttention(self.heads, (key_channels, config.v_head_dim), qkv_format="bshd")
        self.out = te.Linear(self.heads * config.v_head_dim, config.hidden_size, **PRODUCT)
        angles = te.RotaryPositionEmbedding(config.qk_rope_head_dim)(seq).cuda()[:, 0].chunk(2, -1)[0]
        self.angles = angles.cos(), angles.sin()

    def forward(self, x):
        queries, latent, shared_key = self.down(x).split(self.widths, -1)
        by_head = (each.unflatten(-1, (self.heads, -1)) for each in (queries, self.up(latent.contiguous())))
        return self.out(self.attention(*latent_heads(*by_head, shared_key, self.angles, self.value_channels)))


class Experts(torch.nn.Module):
    """With DeepSeek's settings, it has shared experts, and a sigmoid router with a bias."""

    def __init__(self, config):
        super().__init__()
        is_deepseek = config.model_type == "deepseek_v3"
        hidden, width = config.hidden_size, config.moe_intermediate_size
        count = config.n_routed_experts if is_deepseek else config.num_experts
        self.norm = te.RMSNorm(hidden, params_dtype=torch.bfloat16)
        self.router = torch.nn.Parameter(INIT_STD * torch.randn(count, hidden))
        self.route = functools.partial(
            fused_topk_with_score_function, topk=config.num_experts_per_tok, use_pre_softmax=False, num_groups=None,
            group_topk=None, scaling_factor=None, score_function="sigmoid" if is_deepseek else "softmax",
            expert_bias=torch.zeros(count) if is_deepseek else None,
        )  # fmt: skip
        self.fc1 = te.GroupedLinear(count, hidden, 2 * width, **PRODUCT)
        self.fc2 = te.GroupedLinear(count, width, hidden, **PRODUCT)
        self.shared_fc1 = self.shared_fc2 = None
        if is_deepseek:
            self.shared_fc1 = te.Linear(hidden, 2 * config.n_shared_experts * width, **PRODUCT)
            self.shared_fc2 = te.Linear(config.n_shared_experts * width, hidden, **PRODUCT)

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        gates, chosen = self.route(F.linear(tokens, self.router).float())
        # First, so that the GPU has work while the host waits for the sizes.
        shared = None if self.shared_fc1 is None else self.shared_fc2(swiglu(self.shared_fc1(tokens)))
        rows, gates, places, padding, sizes = moe_permute_and_pad_with_probs(
            tokens, gates, chosen, chosen.sum(0), FP8_ROWS
        )
        sizes = sizes.cpu()
        rows = self.fc1(rows, sizes)
        for each in (rows, gates):  # the padding changes with each batch
            torch._dynamo.mark_dynamic(each, 0)
        rows = self.fc2(gated_swiglu(rows, gates), sizes)
        y = te.moe_unpermute(rows, places, restore_shape=tokens.shape, pad_offsets=padding)
        return (y if shared is None else y + shared).view(x.shape)


class Model(torch.nn.Module):
    """`recipe` names that of the layers, or is None for bfloat16."""

    def __init__(self, shape, device, recipe):
        super().__init__()
        config = types.SimpleNamespace(**shape.config)
        attention = LatentAttention if config.model_type == "deepseek_v3" else QwenAttention
        dense = functools.partial(te.LayerNormMLP, config.hidden_size, config.intermediate_size, activation="swiglu")
        self.recipe = recipe and getattr(recipes, recipe)()
        self.blocks = torch.nn.ModuleList()
        with torch.device(device):
            for layer in range(config.num_hidden_layers):
                is_dense = layer < shape.config.get("first_k_dense_replace", 0)
                self.blocks += [attention(config, shape.seq), dense(**NORMED) if is_dense else Experts(config)]
            self.embedding = torch.nn.Parameter(INIT_STD * torch.randn(config.vocab_size, config.hidden_size))
            self.head = te.LayerNormLinear(config.hidden_size, config.vocab_size, **NORMED)
        self.bfloat16()

    def forward(self, tokens):
        x = F.embedding(tokens, self.embedding)
        with te.autocast(enabled=self.recipe is not None, recipe=self.recipe):
            for block in self.blocks:
                x = x + block(x)
        return self.head(x)
