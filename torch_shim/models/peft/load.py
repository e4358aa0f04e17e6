"""`load_adapter`."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.adapter import Adapter, Part
from jax_te.nnx.lora import attach_adapters
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import KernelLayer, find_scalings
from jax_te.nnx.weights import selected_layers
from torch_shim.checkpoints.loading.fill import placed, sharding_of
from torch_shim.errors import CheckpointError, MismatchError, abridged
from torch_shim.formats import detect
from torch_shim.formats.detect import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from torch_shim.formats.files import local_path
from torch_shim.formats.tensors import Tensor
from torch_shim.models.assembly import names_of
from torch_shim.models.families import all_families
from torch_shim.models.families.common.keys import to_halves
from torch_shim.models.peft.modules import (
    EXPERTS_FIRST,
    EXPERTS_SECOND,
    INNER,
    KEY_PREFIX,
    Module,
    modules_of,
)
from torch_shim.models.peft.save import family_name
from torch_shim.models.peft.settings import AdapterSettings, Size, read_settings

_FACTOR = re.compile(rf"{re.escape(KEY_PREFIX)}(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")


class AdapterMismatchError(MismatchError):
    """`load_adapter` has no `rename=` to advise."""

    def __str__(self) -> str:
        problems = super().__str__().splitlines()[1:-1]
        advice = "Load the base that it was trained on, or merge it with PEFT's merge_and_unload."
        return "\n".join(["The adapter does not fit the model, which is unchanged:", *problems, advice])


class StoredAdapter(NamedTuple):
    """A PEFT folder. `factors` has the tensors "A" and "B" of each module, under the name that the file gives it."""

    settings: AdapterSettings
    factors: Mapping[str, Mapping[str, Tensor]]


class _Fitted(NamedTuple):
    """The factors of a module that the model has, still as PEFT stores them."""

    module: Module
    size: Size
    a: Tensor
    b: Tensor


def load_adapter(model: LanguageModel, path: PathLike, *, ignore: Collection[str] = ()) -> None:
    """Give a `tenn.LanguageModel` the LoRA adapters of a PEFT folder, in place, as if by `tenn.add_lora`.

    rsLoRA, ranks and alphas by module, and adapters in only some layers are all kept. The adapters are float32, and
    they train without `lora_dropout`. If this raises, the model is unchanged.

    Args:
      model: The base that the adapter was trained on, without adapters.
      path: A folder with an adapter_config.json.
      ignore: The names of settings in that file to go on without, which would otherwise be refused.

    Raises:
      CheckpointError: The folder is damaged, or holds more than plain LoRA, such as DoRA or whole modules.
      MismatchError: It is for another model, or adapts an embedding, the head or a router.

    Example:
      >>> import jax_te.nnx as tenn, torch_shim
      >>> from flax import nnx
      >>> sizes = dict(vocab_size=32, hidden_size=16, ffn_hidden_size=32, num_layers=1, num_attention_heads=2)
      >>> def new():
      ...     return nnx.eval_shape(lambda: tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), rngs=nnx.Rngs(0)))
      >>> tenn.add_lora(tuned := new(), 4, targets=["o_proj"], rngs=nnx.Rngs(1))
      >>> torch_shim.save_adapter(tuned, "adapter")
      >>> torch_shim.load_adapter(model := new(), "adapter")
      >>> [factor.shape for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))]
      [(1, 16, 4), (1, 4, 16)]
    """
    family_name(model, "load_adapter")
    apply_adapter(model, read_adapter(local_path(path), ignore))


def read_adapter(folder: Path, ignore: Collection[str]) -> StoredAdapter:
    """The folder's settings and lazy tensors, with all that can be checked without a model."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(
            f"There is no {ADAPTER_CONFIG} in {folder}. For an adapter on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    settings = read_settings(folder / ADAPTER_CONFIG, [ignore] if isinstance(ignore, str) else ignore)
    file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    if file is None:
        raise CheckpointError(f"{folder} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_WEIGHTS)}. Copy it too.")
    tensors = detect.read(file).tree
    if not isinstance(tensors, dict) or not tensors:
        raise CheckpointError(f"{file} holds no adapter's tensors. Save it again.")
    factors: dict[str, dict[str, Tensor]] = {}
    others = []
    for key, tensor in tensors.items():
        match = _FACTOR.fullmatch(str(key))
        if match and isinstance(tensor, Tensor):
            factors.setdefault(match["module"], {})[match["factor"]] = tensor
        else:
            others.append(key)
    if others:
        raise CheckpointError(
            f"{file} holds more than the LoRA factors of linear layers, which is not supported: {abridged(others)}. "
            "Merge the adapter with PEFT's merge_and_unload."
        )
    return StoredAdapter(settings, factors)


def apply_adapter(model: LanguageModel, stored: StoredAdapter) -> None:
    if any(scaling.adapter for _, scaling in find_scalings(model)):
        raise ValueError("The model has adapters already. Call tenn.merge_lora, or load its base again.")
    by_product = _fitted_by_product(model, stored)
    layers = {}
    adapters = {}
    for path, layer in selected_layers(model, None).items():
        by_layer = [by_product.get(product, []) for product in names_of(model, tuple(path.split(".")))]
        if any(by_layer):
            layers[path] = layer
            adapters[path] = _filled_adapter(layer, by_layer, stored.settings.use_rslora)
    attach_adapters(layers, adapters, freeze_weights=True)


def _fitted_by_product(model: LanguageModel, stored: StoredAdapter) -> dict[str, list[_Fitted]]:
    """An adapter for transformers 4 has a module for each expert, and one for transformers 5 a tensor for all."""
    family = family_name(model, "load_adapter")
    modules = modules_of(family, model.config, fused_experts=False)
    modules |= modules_of(family, model.config, fused_experts=True)
    by_product: dict[str, list[_Fitted]] = {}
    problems = []
    for stored_name, factors in stored.factors.items():
        name = _unwrapped(stored_name, stored)
        module = modules.get(all_families()[family].in_modules(name))
        if module is None:
            problems.append(f"{name} is no projection of this model's attention or MLPs")
        elif misfits := list(_misfits(name, module, factors, stored.settings)):
            problems += misfits
        else:
            b = factors["B"].take(to_halves(factors["B"].shape[0]), axis=0) if module.interleaved else factors["B"]
            fitted = _Fitted(module, stored.settings.size_of(name), factors["A"], b)
            by_product.setdefault(module.product, []).append(fitted)
    if problems:
        raise AdapterMismatchError(problems)
    return by_product


def _unwrapped(name: str, stored: StoredAdapter) -> str:
    """The name of the experts' tensor that PEFT's wrapper of this name adapts. Any other name stays."""
    if name.endswith(f".experts.{INNER}"):
        return f"{name.removesuffix(INNER)}{EXPERTS_FIRST}"
    if not name.endswith(".experts"):
        return name
    second = f"{name}.{EXPERTS_SECOND}"
    return second if stored.settings.targets_parameter(second) else f"{name}.{EXPERTS_FIRST}"


def _misfits(name: str, module: Module, factors: Mapping[str, Tensor], settings: AdapterSettings) -> Iterator[str]:
    is_target = settings.targets_parameter if module.experts else settings.targets_module
    if not is_target(name):
        yield f"{name} has factors, but is no target in {ADAPTER_CONFIG}"
        return
    width = settings.size_of(name).rank * (module.experts or 1)
    for factor, shape in {"A": (width, module.inputs), "B": (module.stop - module.start, width)}.items():
        tensor = factors.get(factor)
        if tensor is None:
            yield f"missing: {name}.lora_{factor}"
        elif tensor.shape != shape:
            yield f"{name}.lora_{factor} has shape {tensor.shape}, and the model and the rank imply {shape}"
        elif not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize == 1:
            yield f"{name}.lora_{factor} is {tensor.dtype}; factors must be floats of at least 16 bits"


def _filled_adapter(layer: KernelLayer, by_layer: Sequence[Sequence[_Fitted]], use_rslora: bool) -> Adapter:
    """The adapter of a stack, given the stored modules of each of its layers."""
    ranges = sorted({(fitted.module.start, fitted.module.stop) for fitted in itertools.chain(*by_layer)})
    if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(ranges)):
        raise CheckpointError("The adapter has both forms of experts: a module for each, and one tensor for all.")
    parts = [_part(columns, by_layer, use_rslora) for columns in ranges]
    adapter = Adapter(layer, parts, jnp.float32, jax.random.key(0))
    a = np.zeros(adapter.lora_a.shape, np.float32)
    b = np.zeros(adapter.lora_b.shape, np.float32)
    for number, in_layer in enumerate(by_layer):
        for module, size, stored_a, stored_b in in_layer:
            in_a, in_b = adapter.slices_of(ranges.index((module.start, module.stop)), number)
            where = (number,) if module.expert is None else (number, module.expert)
            experts = (module.experts,) if module.experts else ()
            # PEFT keeps the experts' factors as `[experts * rank, in]` and `[out, rank * experts]`.
            a[where][..., in_a] = stored_a.read().reshape(*experts, size.rank, -1).swapaxes(-1, -2)
            b[where][..., : size.rank, in_b] = stored_b.read().reshape(-1, size.rank, *experts).T
    _assign(adapter.lora_a, a)
    _assign(adapter.lora_b, b)
    return adapter


def _part(columns: tuple[int, int], by_layer: Sequence[Sequence[_Fitted]], use_rslora: bool) -> Part:
    sizes = []
    for in_layer in by_layer:
        found = {fitted.size for fitted in in_layer if (fitted.module.start, fitted.module.stop) == columns}
        if len(found) > 1:
            raise CheckpointError(
                f"The experts of {in_layer[0].module.product} differ in their rank_pattern or alpha_pattern, which is "
                "not supported. Merge the adapter with PEFT's merge_and_unload."
            )
        sizes.append(found.pop() if found else Size(rank=0, alpha=0.0))
    ranks, alphas = zip(*sizes, strict=True)
    return Part(*columns, ranks, alphas, use_rslora)


def _assign(variable: nnx.Variable, values: np.ndarray) -> None:
    variable.set_value(placed(values, sharding_of(variable.get_value())))
