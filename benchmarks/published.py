"""A published model of each family, as the entries of its config.json that differ from transformers' defaults."""

SLIDING, FULL = "sliding_attention", "full_attention"


def _config(model_type, vocab, hidden, ffn, layers, heads, kv_heads, **more):
    return dict(
        model_type=model_type, vocab_size=vocab, hidden_size=hidden, intermediate_size=ffn, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=kv_heads, **more,
    )  # fmt: skip


def _yarn(factor, positions, **more):
    return dict(rope_type="yarn", factor=factor, original_max_position_embeddings=positions, **more)


_DEEPSEEK_YARN = _yarn(40.0, 4096, mscale=1.0, mscale_all_dim=1.0)
# fmt: off
PUBLISHED = {
    "Llama-3.1-8B": _config("llama", 128256, 4096, 14336, 32, 32, 8),
    "Mistral-7B": _config("mistral", 32000, 4096, 14336, 32, 32, 8, sliding_window=4096),
    "Ministral-8B": _config(
        "ministral", 131072, 4096, 12288, 36, 32, 8, head_dim=128, sliding_window=32768,
        layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 9,
    ),
    "Mixtral-8x7B": _config("mixtral", 32000, 4096, 14336, 32, 32, 8, num_local_experts=8, num_experts_per_tok=2),
    "Minitron-8B": _config("nemotron", 256000, 4096, 16384, 32, 48, 8, head_dim=128),
    "GPT-2": dict(model_type="gpt2", vocab_size=50257, n_embd=768, n_layer=12, n_head=12, n_positions=1024),
    "Qwen2.5-7B": _config("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "Qwen1.5-MoE-A2.7B": _config(
        "qwen2_moe", 151936, 2048, 5632, 24, 16, 16, num_experts=60, num_experts_per_tok=4,
        moe_intermediate_size=1408, shared_expert_intermediate_size=5632,
    ),
    "Qwen3-8B": _config("qwen3", 151936, 4096, 12288, 36, 32, 8, head_dim=128),
    "Qwen3-30B-A3B": _config(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, norm_topk_prob=True,
    ),
    "Gemma-2-9B": _config("gemma2", 256000, 3584, 14336, 42, 16, 8, head_dim=256, query_pre_attn_scalar=256),
    "Gemma-3-1B": _config(
        "gemma3_text", 262144, 1152, 6912, 26, 4, 1, head_dim=256, query_pre_attn_scalar=256, sliding_window=512
    ),
    "Phi-3-mini": _config("phi3", 32064, 3072, 8192, 32, 32, 32, sliding_window=2047),
    "Phi-4-mini": _config("phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, tie_word_embeddings=True),
    "OLMo-2-7B": _config("olmo2", 100352, 4096, 11008, 32, 32, 32),
    "Olmo-3-7B": _config("olmo3", 100278, 4096, 11008, 32, 32, 32, sliding_window=4096, rope_scaling=_yarn(8.0, 8192)),
    "SmolLM3-3B": _config("smollm3", 128256, 2048, 11008, 36, 16, 4),
    "Granite-3.3-2B": _config(
        "granite", 49159, 2048, 8192, 40, 32, 8, attention_multiplier=0.015625, embedding_multiplier=12.0,
        logits_scaling=8.0, residual_multiplier=0.22, tie_word_embeddings=True,
    ),
    "GLM-4.5-Air": _config(
        "glm4_moe", 151552, 4096, 10944, 46, 96, 8, head_dim=128, attention_bias=True, partial_rotary_factor=0.5,
        n_routed_experts=128, num_experts_per_tok=8, moe_intermediate_size=1408, first_k_dense_replace=1,
    ),
    "gpt-oss-20b": _config(
        "gpt_oss", 201088, 2880, 2880, 24, 64, 8, head_dim=64, num_local_experts=32, num_experts_per_tok=4
    ),
    "DeepSeek-V3": _config("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, rope_scaling=_DEEPSEEK_YARN),
    # Its sizes, with V3's router.
    "DeepSeek-V2-Lite": _config(
        "deepseek_v3", 102400, 2048, 10944, 27, 16, 16, q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128,
        qk_rope_head_dim=64, v_head_dim=128, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
        moe_intermediate_size=1408, first_k_dense_replace=1, n_group=1, topk_group=1, routed_scaling_factor=1.0,
    ),
}
# fmt: on
