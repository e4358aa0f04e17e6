"""What every family must have in common with transformers, checked on tiny models in float32."""

import copy
import dataclasses
from pathlib import Path
from types import ModuleType

import numpy as np
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.nnx.models.config import computation
from tests.torch_shim.models.folders import assert_same_tensors

TOKENS = np.random.default_rng(0).integers(3, 50, (2, 12))
SIZES = dict(vocab_size=50, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, max_position_embeddings=64)
SIZES |= dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=30.0)


def read(settings):
    return tenn.LanguageModelConfig.from_hugging_face(settings)


@nnx.jit
def _step(model):
    _, gradients = tenn.value_and_grad(lambda model: model.loss(TOKENS))(model)
    nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(model, gradients)


@dataclasses.dataclass
class Comparison:
    """`settings` are those of a config.json. The folder that transformers writes is `folder / "theirs"`."""

    torch: ModuleType
    transformers: ModuleType
    folder: Path

    def their_config(self, settings):
        return self.transformers.AutoConfig.for_model(**copy.deepcopy(settings))

    def written(self, settings):
        self.torch.manual_seed(0)
        theirs = self.transformers.AutoModelForCausalLM.from_config(self.their_config(settings)).eval()
        for tensor in theirs.state_dict().values():  # so that each norm and bias matters
            tensor += 0.2 * self.torch.randn_like(tensor)
        theirs.save_pretrained(self.folder / "theirs")
        return theirs

    def their_logits(self, theirs, tokens=TOKENS):
        return theirs(self.torch.tensor(tokens)).logits.detach().numpy()

    def saved(self, model, name, **options):
        """The model as transformers reads it from a save."""
        torch_shim.save_model(model, self.folder / name, **options)
        load = self.transformers.AutoModelForCausalLM.from_pretrained
        theirs, problems = load(self.folder / name, output_loading_info=True)
        assert not any(problems.values())
        return theirs

    def logits(self, settings):
        """Returns both models, ours with an FP8 recipe."""
        theirs = self.written(settings)
        model = torch_shim.load_model(self.folder / "theirs", recipe=te.Float8CurrentScaling())
        self.same_logits(model, theirs)
        return model, theirs

    def same_logits(self, model, theirs, tokens=TOKENS):
        with te.autocast(enabled=False):
            np.testing.assert_allclose(model(tokens), self.their_logits(theirs, tokens), atol=1e-4, rtol=0)

    def greedy_text(self, model, theirs):
        mask = np.arange(6) >= np.array([[0], [2]])
        prompts = dict(input_ids=self.torch.tensor(TOKENS[:, :6]), attention_mask=self.torch.tensor(mask).long())
        expected = theirs.generate(**prompts, max_new_tokens=8, do_sample=False, pad_token_id=0, use_cache=False)
        with te.autocast(enabled=False):
            np.testing.assert_array_equal(model.generate(TOKENS[:, :6], 8, prompt_mask=mask), expected)

    def weights_back(self, model):
        torch_shim.save_model(model, self.folder / "back")
        assert_same_tensors(self.folder / "back", self.folder / "theirs")

    def after_training(self, model, theirs):
        _step(model)
        trained = self.saved(model, "trained")
        assert type(trained) is type(theirs)
        self.same_logits(model, trained)
        for (name, new), old in zip(trained.named_parameters(), theirs.parameters(), strict=True):
            assert new.equal(old) == ("vision" in name or "projector" in name), name

    def as_if_new(self, model, theirs):
        """A model that comes from no folder finds its family, and its optimizer has the order of torch's."""
        model = nnx.clone(model)
        model.origin = None
        optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
        new = self.saved(model, "new", optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})
        np.testing.assert_allclose(self.their_logits(new), self.their_logits(theirs), atol=1e-6)
        (group,) = self.torch.load(self.folder / "new" / "optimizer.pt")["param_groups"]
        assert group["param_names"] == [name for name, _ in theirs.named_parameters()]

    def everything(self, settings):
        model, theirs = self.logits(settings)
        self.greedy_text(model, theirs)
        self.weights_back(model)
        self.as_if_new(model, theirs)
        self.after_training(model, theirs)

    def settings(self, settings):
        """What the settings leave out, or spell in an older way, means here what it means to transformers."""
        assert computation(read(settings)) == computation(read(self.their_config(settings).to_dict()))
