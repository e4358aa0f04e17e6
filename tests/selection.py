"""Which runs a test belongs to. Each entry is the start of test ids, as `pytest --durations` prints them."""

# Slow tests whose subject a quicker test covers too. CI runs them, and the README's command does not. A test can also
# carry the marker `exhaustive` itself.
EXHAUSTIVE = ("tests/parallel/test_collectives.py::test_the_bytes_",)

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
