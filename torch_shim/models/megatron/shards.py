"""Which parts of which weights each of Megatron's ranks held, and in what order. Its optimizer stores no names."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax_te.nnx.models.config import LanguageModelConfig, layer_kind
from torch_shim.errors import CheckpointError
from torch_shim.formats.megatron_ranks import Rank, group_sizes
from torch_shim.formats.tensors import Shape
from torch_shim.models.megatron.names import EMBEDDING, EXPERT_BIAS, OUTPUT_LAYER, parameter_names
from torch_shim.models.megatron.settings import Settings

_SPLIT_BY_OUTPUT = re.compile(
    r"(linear_qkv|linear_q_proj|_up_proj|linear_fc1|eh_proj|word_embeddings|output_layer)\.(weight|bias)$"
)
_SPLIT_BY_INPUT = re.compile(r"(linear_proj|linear_fc2)\.weight$")
# Without Transformer Engine, the norm of `linear_qkv` is a module of its own, which comes before attention.
_BEFORE_ATTENTION = re.compile(r"\.(enorm|hnorm|eh_proj)\.|linear_qkv\.layer_norm_")
_TE_WEIGHT = re.compile(r"layers\.(\d+)\..*(?:linear_\w+|eh_proj)\.weight$")


class Shard(NamedTuple):
    """One parameter of one rank: a box of the weight `key`, or two boxes if it has gates.

    Attributes:
      offsets, sizes: Where each box starts, and the sizes that they share.
      is_fp8: Whether the rank stored it in FP8, which gives it a buffer of its own.
    """

    key: str
    offsets: tuple[Shape, ...]
    sizes: Shape
    is_expert: bool
    is_fp8: bool

    @property
    def size(self) -> int:
        return len(self.offsets) * math.prod(self.sizes)

    @property
    def shape(self) -> Shape:
        rows, *rest = self.sizes[self.is_expert :]
        return len(self.offsets) * rows, *rest


class Sharding:
    """How a run spread its weights over its ranks. `shapes` are those of the whole weights, with experts stacked."""

    def __init__(self, settings: Settings, config: LanguageModelConfig, shapes: Mapping[str, Shape]) -> None:
        self.settings = settings
        self.config = config
        self.shapes = shapes
        self.sizes = group_sizes(settings)
        self.expert_cuts = settings.get("expert_tensor_parallel_size") or self.sizes.tensor
        self.keys = [key for key in parameter_names(config) if key in shapes and not key.endswith(EXPERT_BIAS)]

    def rank(self, index: int, of_experts: bool) -> Rank:
        """The rank that has this number in its model-parallel group."""
        rest, tensor = divmod(index, self.expert_cuts if of_experts else self.sizes.tensor)
        return Rank(tensor, *divmod(rest, self.sizes.expert if of_experts else 1))

    def chunks(self, rank: Rank) -> list[list[Shard]]:
        """For each of the rank's virtual stages, its parameters in the order of `named_parameters`."""
        counts = _layer_counts(self.settings, self.sizes.stage)
        starts = [0, *itertools.accumulate(counts)]
        chunks = []
        for position in range(rank.stage, len(counts), self.sizes.stage):
            layers = range(starts[position], starts[position + 1])
            shards = self._under("embedding.", rank) if position == 0 else []
            shards += [shard for layer in layers for shard in self._layer(f"decoder.layers.{layer}.", rank)]
            if layers and layers.stop == self.config.num_layers:
                shards += self._under("decoder.final_layernorm.", rank)
                for depth in range(self.config.prediction_layers):
                    shards += self._layer(f"mtp.layers.{depth}.", rank)
            if position == len(counts) - 1 and not (self.config.tie_embeddings and position == 0):
                shards.append(self._shard(EMBEDDING if self.config.tie_embeddings else OUTPUT_LAYER, rank))
            chunks.append(shards)
        return chunks

    def _under(self, prefix: str, rank: Rank) -> list[Shard]:
        return [self._shard(key, rank) for key in self.keys if key.startswith(prefix)]

    def _layer(self, prefix: str, rank: Rank) -> Iterator[Shard]:
        keys = [key for key in self.keys if key.startswith(prefix)]
        is_local = self.settings.get("transformer_impl") == "local" or self.settings.get("spec") == ["local"]
        if is_local:
            keys.sort(key=lambda key: not _BEFORE_ATTENTION.search(key))
        stacked = [key for key in keys if ".experts." in key]
        first = keys.index(stacked[0]) if stacked else len(keys)
        yield from (self._shard(key, rank) for key in keys[:first])
        count = self.config.num_experts // self.sizes.expert
        # Grouped experts share a module for each of the two products. Otherwise each expert is a module.
        products = ("linear_fc1", "linear_fc2") if self.settings.get("moe_grouped_gemm") and not is_local else ("",)
        for product, expert in itertools.product(products, range(rank.expert * count, (rank.expert + 1) * count)):
            yield from (self._shard(key, rank, expert) for key in stacked if product in key)
        yield from (self._shard(key, rank) for key in keys[first + len(stacked) :])

    def _shard(self, key: str, rank: Rank, expert: int | None = None) -> Shard:
        leading = () if expert is None else (expert,)
        sizes = list(self.shapes[key][len(leading) :])
        cuts = self.expert_cuts if leading else self.sizes.tensor
        offsets = [[0] * len(sizes)]
        if (by_output := _SPLIT_BY_OUTPUT.search(key)) or _SPLIT_BY_INPUT.search(key):
            axis = 0 if by_output else 1
            halves = 2 if "linear_fc1" in key and "glu" in self.config.activation else 1
            sizes[axis] //= cuts * halves
            starts = [(half * cuts + rank.tensor % cuts) * sizes[axis] for half in range(halves)]
            offsets = [[start * (i == axis) for i in range(len(sizes))] for start in starts]
        layer = _TE_WEIGHT.search(key) if self.settings.get("fp8_param_gather") else None
        first_layer = self.config.num_layers if key.startswith("mtp.") else 0
        return Shard(
            key,
            tuple((*leading, *each) for each in offsets),
            (*(1 for _ in leading), *sizes),
            is_expert=bool(leading),
            is_fp8=layer is not None and layer_kind(self.config, first_layer + int(layer[1])).in_fp8,
        )


def _layer_counts(settings: Settings, stages: int) -> list[int]:
    """How many layers each stage has, in the order in which a token passes them. Virtual stages go round the ranks."""
    if layout := settings.get("pipeline_model_parallel_layout"):
        if isinstance(layout, list):
            return [stage.count("decoder") for stage in layout]
        if not isinstance(layout, str):
            raise CheckpointError("pipeline_model_parallel_layout was not saved as text, so the stages are unknown.")
        for repeated in (r"\((.*?)\)\*(\d+)", r"(.)\*(\d+)"):
            layout = re.sub(repeated, lambda found: found[1] * min(int(found[2]), 1000), layout)
        return [stage.count("t") for stage in layout.split("|")]
    first, last = (settings.get(f"decoder_{end}_pipeline_num_layers") for end in ("first", "last"))
    stated = {stage: count for stage, count in ((0, first), (stages - 1, last)) if count is not None}
    embedding, loss = (bool(settings.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss"))
    even = (settings["num_layers"] + embedding + loss - sum(stated.values())) // max(stages - len(stated), 1)
    rounds = (stages > 1 and settings.get("virtual_pipeline_model_parallel_size")) or 1
    counts = [stated.get(stage, even) // rounds for stage in range(stages)] * rounds
    counts[0] -= embedding
    counts[-1] -= loss
    return counts
