"""Other libraries' trainers know nothing of FP8 state. They train under the default recipe, and resume their own runs.

Each test takes two steps in FP8, and a third in a new trainer that starts from other weights and the saved run.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import relative_error

TOKENS = np.random.default_rng(0).integers(64, size=(8, 16), dtype=np.int32)
# At a scale of 1, the gradients of so small a loss would all round to zero.
LOSS_FACTOR = 1e-6
LEARNING_RATE = 1e-3 / LOSS_FACTOR  # small enough that the steps do not magnify each other's rounding


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_trains_alike(start, in_fp8, exact, bound=0.15):
    assert 0.005 < relative_error(in_fp8 - start, exact - start) < bound


def in_fp8(loss, **options):
    """A loss with the original's arguments. No trainer stores its state, so each call gets a fresh one."""
    converted = te.convert(loss, te.DelayedScaling(), **options)
    return lambda weights, *args, **kwargs: converted(
        weights, converted.init(weights, *args, **kwargs), *args, **kwargs
    )


def test_the_peft_trainer_of_tunix(tmp_path):
    qwen3 = pytest.importorskip("tunix.models.qwen3.model")
    peft = pytest.importorskip("tunix.sft.peft_trainer")

    def build(seed):
        return qwen3.Qwen3(qwen3.ModelConfig(1, 64, 32, 32, 2, 16, 1, 10000, 1e-6, True), rngs=nnx.Rngs(seed))

    def loss(model, tokens):
        positions = jnp.broadcast_to(jnp.arange(16), tokens.shape)
        logits, _ = model(tokens, positions, None, jnp.tril(jnp.ones((8, 16, 16), bool)))
        return LOSS_FACTOR * optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    def train(model, steps, folder=None):
        config = peft.TrainingConfig(eval_every_n_steps=10, max_steps=steps, checkpoint_root_directory=folder)
        trainer = peft.PeftTrainer(model, optax.sgd(LEARNING_RATE, momentum=0.9), config).with_loss_fn(loss)
        trainer.train([{"tokens": TOKENS}] * steps)
        return flat(nnx.state(model, nnx.Param))

    train(tenn.convert(build(0), verbose=False), 2, str(tmp_path))
    resumed = train(tenn.convert(build(1), verbose=False), 3, str(tmp_path))
    assert_trains_alike(flat(nnx.state(build(0), nnx.Param)), resumed, train(build(0), 3))


def test_the_fit_of_keras(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")

    class Fp8Model(keras.Model):
        def compute_loss_and_updates(self, *args, **kwargs):
            return in_fp8(super().compute_loss_and_updates)(*args, **kwargs)

    def build(kind, seed):
        keras.utils.set_random_seed(seed)
        tokens = keras.Input((15,), dtype="int32")
        x = keras.layers.LayerNormalization()(keras.layers.Embedding(64, 32)(tokens))
        x += keras.layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True)
        model = kind(tokens, keras.layers.Dense(64)(x))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(LEARNING_RATE, momentum=0.9), loss, loss_weights=LOSS_FACTOR)
        model.optimizer.build(model.trainable_variables)
        return model

    def train(model, steps):
        model.fit(TOKENS[:, :-1], TOKENS[:, 1:], epochs=steps, shuffle=False, verbose=0)
        return flat(model.get_weights())

    train(first := build(Fp8Model, 0), 2)
    first.save_weights(tmp_path / "run.weights.h5")
    resumed = build(Fp8Model, 1)
    resumed.load_weights(tmp_path / "run.weights.h5")
    exact = build(keras.Model, 0)
    assert_trains_alike(flat(exact.get_weights()), train(resumed, 1), train(exact, 3))


def test_the_trainer_of_levanter(tmp_path):
    trainers = pytest.importorskip("levanter.trainer")
    import haliax
    from levanter import checkpoint, tracker
    from levanter.layers.attention import AttentionBackend
    from levanter.models import llama, lm_model

    sizes = dict(max_seq_len=16, hidden_dim=32, intermediate_dim=32, num_layers=2, num_heads=2, num_kv_heads=1)
    config = llama.LlamaConfig(**sizes, attn_backend=AttentionBackend.VANILLA, gradient_checkpointing=False)

    def build(seed):
        return llama.LlamaLMHeadModel.init(haliax.Axis("vocab", 64), config, key=jax.random.key(seed))

    def loss(model, example, key=None):
        return LOSS_FACTOR * model.compute_next_token_loss(example, key=key)

    def train(loss, seed, steps, run):
        settings = trainers.TrainerConfig(
            id=run, num_train_steps=steps, train_batch_size=8, log_dir=tmp_path, log_jaxprs=False, log_xla_hlo=False,
            checkpointer=checkpoint.CheckpointerConfig(base_path=str(tmp_path)),
        )  # fmt: skip
        optimizer = optax.sgd(LEARNING_RATE, momentum=0.9)
        # With a tracker in place, the trainer starts none of its own, which would report to a server.
        with tracker.current_tracker(tracker.NoopTracker()), trainers.Trainer(settings, optimizer, loss) as trainer:
            state = trainer.initial_state(jax.random.PRNGKey(0), model_init=lambda: build(seed))
            example = haliax.vmap(lm_model.LmExample.causal, "batch")(haliax.named(TOKENS, ("batch", "position")))
            return flat(trainer.train(state, [example] * steps).state.model)

    fp8_loss = in_fp8(loss, where=lambda path, _: "lm_head" not in path)
    train(fp8_loss, 0, 2, "fp8")
    resumed = train(fp8_loss, 1, 3, "fp8")
    # This model is more sensitive: rounding its layers' operands to FP8 by hand puts one gradient off by 0.21 too.
    assert_trains_alike(flat(jax.jit(build)(0)), resumed, train(loss, 0, 3, "exact"), bound=0.21)
