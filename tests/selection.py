"""Which runs a test belongs to. Each entry is the start of test ids, as `pytest --durations` prints them."""

# Tests that take several seconds. CI runs them, and the README's command does not. A test can also carry the marker
# `exhaustive` itself.
EXHAUSTIVE = (
    "tests/attention/test_vjp.py::test_a_layer_with_tensor_and_sequence_parallelism",
    "tests/capture/test_packed_state.py::test_fp8_adds_two_arrays",
    "tests/capture/test_packed_state.py::test_training_on_a_mesh[AxisType.Explicit",
    "tests/capture/test_steps.py::test_twenty_captured_steps_equal_twenty_jit_steps[transformer_layer",
    "tests/checkpoints/test_resume.py::test_a_new_process_goes_on",
    "tests/checkpoints/test_resume.py::test_two_processes_restore",
    "tests/conversion/test_other_libraries.py::test_every_weight_product_becomes_fp8[equinox_model",
    "tests/examples/test_examples.py::test_llama_learns",
    "tests/examples/test_train_gpt.py::test_it_learns_the_users_text",
    "tests/kernels/test_matmul_output.py::test_a_layer_computes_the_same",
    "tests/linen/test_layers.py::test_the_example_learns",
    "tests/linen/test_overwrite.py::test_a_loop_that_leaves_the_state_alone",
    "tests/linen/test_overwrite.py::test_a_train_state_advances_as_under_value_and_grad[jitted",
    "tests/linen/test_overwrite.py::test_a_train_state_advances_as_under_value_and_grad[skipping",
    "tests/linen/test_overwrite.py::test_a_train_state_advances_as_under_value_and_grad[twice",
    "tests/linen/test_own_products.py::test_a_run_from_before",
    "tests/linen/test_own_products.py::test_every_product_of_a_model_becomes_fp8[Float8",
    "tests/linen/test_own_products.py::test_the_ends_of_a_stack",
    "tests/nnx/layers/test_grouped_linear.py::test_the_example_learns",
    "tests/nnx/layers/test_layers_fp8.py::test_checkpointing_keeps",
    "tests/nnx/layers/test_layers_fp8.py::test_sharding_annotations",
    "tests/nnx/layers/test_layers_fp8.py::test_stacked_layers_under_scan",
    "tests/nnx/models/test_language_model.py::test_sizes_that_the_mesh_does_not_divide",
    "tests/nnx/test_convert.py::test_freezing_keeps_ties",
    "tests/nnx/test_lora.py::test_adapters_train_save_and_merge[Converted",
    "tests/nnx/test_ordinary_flax.py::test_a_stack_along_any_axis",
    "tests/nnx/test_other_models.py::test_lora_on_scanned_attention",
    "tests/nnx/test_own_products.py::test_every_product_of_a_model_becomes_fp8[Delayed",
    "tests/parallel/test_collectives.py::test_all_amaxes_cross",
    "tests/parallel/test_collectives.py::test_the_bytes_",
    "tests/parallel/test_steps.py::test_a_first_step_is",
    "tests/parallel/test_steps.py::test_a_layer_in_sbhd",
    "tests/parallel/test_steps.py::test_a_ragged_product_runs",
    "tests/parallel/test_steps.py::test_a_step_equals_that_of_one_device[experts",
    "tests/parallel/test_steps.py::test_three_microbatches",
    "tests/products/test_vjp.py::test_one_block_with_a_trained_and_a_frozen_weight[grouped",
    "tests/products/test_vjp.py::test_scales_follow_a_change_of_format",
    "tests/test_differential.py::test_a_nest_of_transformations",
    "tests/test_differential.py::test_rare_nests",
    "tests/test_docs.py::test_the_code_runs[convert-your-model]",
    "tests/test_docs.py::test_the_code_runs[diagnostics]",
    "tests/test_docs.py::test_the_code_runs[fine-tune]",
    "tests/test_docs.py::test_the_code_runs[pretrain]",
    "tests/test_docs.py::test_the_code_runs[your-model]",
    "tests/torch_shim/checkpoints/test_hf_llama.py::test_three_more_adamw_steps",
    "tests/torch_shim/models/test_optimizer.py::test_training_goes_on_as_in_megatron",
    "tests/torch_shim/te/test_recordings.py::test_checkpoint_continues_as_te_did[layer_decoder",
)

# Conversion reads the parameters of these primitives, which JAX changes between releases.
CONVERTED_PRIMITIVES = (
    *(f"test_it_finds_the_weight_products_and_no_others[{name}]" for name in ("jit", "scan", "cond", "shard_map")),
    "test_a_while_loop_is_entered",
    "test_a_custom_jvp",
    "test_a_checkpoint_keeps_its_policy",
    "test_the_ends_of_a_stack",
    "test_a_ragged_product",
)
# These also run on the oldest and the newest JAX.
ON_EVERY_JAX = (
    "tests/backend/",
    "tests/capture/test_calls.py",
    *(f"tests/conversion/test_function.py::{name}" for name in CONVERTED_PRIMITIVES),
    "tests/kernels/test_kernels.py",
    "tests/linen/test_overwrite.py::test_mistakes_are_reported",
    "tests/products/test_recordings.py",
    "tests/scaling/test_dropped_state.py",
    "tests/scaling/test_transforms.py",
    "tests/test_docs.py::test_the_code_runs[README]",
    "tests/test_docs.py::test_the_code_runs[migration]",
    "tests/test_docs.py::test_the_code_runs[move-a-run]",
)

MARKED = {"exhaustive": EXHAUSTIVE, "every_jax": ON_EVERY_JAX}
