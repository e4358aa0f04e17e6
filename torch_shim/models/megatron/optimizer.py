"""Adam's state from each of the forms in which Megatron saves it, under the names of a `LanguageModel`."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.checkpoints.adam import MOMENTS, AdamState, is_optimizer, master_weight
from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import torch_save
from torch_shim.formats.files import Saved, open_file
from torch_shim.formats.megatron import interleaved_weights
from torch_shim.formats.tensors import Box, Shape, Tensor, Tile, box_at, stack, tiled
from torch_shim.models.megatron import names
from torch_shim.models.megatron.read import Run, open_run, values_of
from torch_shim.models.megatron.resumption import parameter_groups
from torch_shim.models.megatron.shards import Shard, Sharding
from torch_shim.models.source import OptimizerSource

_MASTER = "master_param"
_KEY = re.compile(r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.(.*?)(?:/shard_0_1)?")
_BUCKET = re.compile(r"gbuf_idx_(\d+)\.dtype_(.*)\.bucket_idx_(\d+)\.(\w+)")
_ALIGNMENT = 64  # of each parameter's start within its bucket
_TOLERANCE = 0.1  # FP8 rounds a weight by 0.04 of its norm, and another weight's master is off by 1.4
_ADVICE = "Save the run with --ckpt-format torch_dist --dist-ckpt-optim-fully-reshardable, which stores names."

State = dict[str, Tensor]  # "exp_avg", "exp_avg_sq" and perhaps the master weights


class Placed(NamedTuple):
    """One rank's parameter, the tensors that hold its state, and the row-major position in them where that starts."""

    shard: Shard
    state: State
    start: int


@dataclasses.dataclass(frozen=True)
class _Buffer:
    """The distributed optimizer's flat tensors for the parameters of one type in one virtual stage.

    `is_joined` says that its buckets were saved end to end, as one.
    """

    is_fp8: bool
    buckets: list[State]
    is_joined: bool = False


def read_adam(path: Path, config: LanguageModelConfig) -> OptimizerSource:
    run = open_run(path)
    settings = run.sources[0]
    adam = run.checkpoint.optimizer
    stored = {key: values_of(weight) for key, weight in run.checkpoint.weights.items()}
    with parsing(path):
        if str(settings.get("optimizer") or "adam").lower() not in ("adam", "adamw"):
            raise CheckpointError(f"Megatron ran with optimizer={settings['optimizer']}, whose state is not Adam's.")
        weights = names.gathered(stored, config, stack)
        if run.contents.unnamed_optimizer:
            if interleaved := interleaved_weights(run.checkpoint.weights, settings):
                raise CheckpointError(f"{next(iter(interleaved.values()))} reordered the optimizer's state. {_ADVICE}")
            step, state = _unnamed(run, config, weights)
        elif adam:
            step = adam.step()
            state = _named(adam, config)
        else:
            raise CheckpointError("it holds no state of Adam, as under --no-save-optim. Start the optimizer afresh.")
        is_precision_aware = bool(settings.get("use_precision_aware_optimizer"))
        masters = {
            key: _checked(key, _master(weights[key], value, is_precision_aware), weights[key])
            for key, value in state.get(_MASTER, {}).items()
            if key in weights and value.shape == weights[key].shape
        }
        if unplaced := state.get(_MASTER, {}).keys() - masters.keys():
            raise CheckpointError(f"the master weights {abridged(sorted(unplaced))} fit none of the model's weights.")
        tensors = (state["exp_avg"], state["exp_avg_sq"], masters)
        return OptimizerSource(step, *(names.to_ours(each, config) for each in tensors))


def _named(adam: AdamState, config: LanguageModelConfig) -> dict[str, dict[str, Tensor]]:
    if other := adam.other_algorithm():
        raise CheckpointError(f"the optimizer's state is that of {other}, not Adam's.")
    found = {
        name: {str(key): values_of(entry[name]) for key, entry in adam.state.items() if name in entry}
        for name in (*MOMENTS, _MASTER)
    }
    return {name: names.gathered(tensors, config, stack) for name, tensors in found.items()}


def _master(weight: Tensor, master: Tensor, is_precision_aware: bool) -> Tensor:
    """The precision-aware optimizer stores only the 16 bits by which a master differs from its bfloat16 weight."""
    if is_precision_aware and master.dtype == np.float32:  # gathering them from the ranks made floats of them
        row = master.read_box((*(slice(0, 1) for _ in master.shape[1:]), slice(0, master.shape[-1])))
        if not (row % 1).any() and (row.any() or not (master.read() % 1).any()):
            master = master.astype(np.int16)
    return master_weight(weight, master)


def _agree(master: np.ndarray, weight: np.ndarray) -> bool:
    weight = weight.astype(np.float32)
    return not np.linalg.norm(master.astype(np.float32) - weight) > _TOLERANCE * np.linalg.norm(weight)


def _checked(key: str, master: Tensor, weight: Tensor) -> Tensor:
    """The order of unnamed state is inferred. The master weights, which lie as the moments do, prove it."""

    def read_box(box: Box) -> np.ndarray:
        values = master.read_box(box)
        rows = max(2**16 // max(math.prod(values.shape[1:]), 1), 1)  # a sample, so that nothing is read twice
        sample = (slice(box[0].start, min(box[0].start + rows, box[0].stop)), *box[1:])
        if not _agree(values[:rows], weight.read_box(sample)):
            raise CheckpointError(f"The optimizer's state for {key} is not where Megatron's order puts it. {_ADVICE}")
        return values

    return dataclasses.replace(master, read_box=read_box)


def _unnamed(
    run: Run, config: LanguageModelConfig, weights: Mapping[str, Tensor]
) -> tuple[int, dict[str, dict[str, Tensor]]]:
    """The step, and each kind of Adam's tensors under the keys of the weights."""
    sharding = Sharding(run.sources[0], config, {key: weight.shape for key, weight in weights.items()})
    saved = run.contents.unnamed_optimizer
    by_key: dict[str, list[Placed]] = collections.defaultdict(list)
    if all(isinstance(key, str) for key in saved):
        placed = list(_from_chunks(saved, sharding))
    else:
        ranks = (_from_rank(own, file, sharding.chunks(rank), weights) for rank, (own, file) in saved.items())
        placed = [each for rank in ranks for each in rank]
    for each in placed:
        by_key[each.shard.key].append(each)

    keys = [key for key in sharding.keys if not (config.tie_embeddings and key == names.OUTPUT_LAYER)]
    with_masters = [key for key, parts in by_key.items() if any(_MASTER in part.state for part in parts)]
    found = {name: {key: _whole(name, key, weights[key].shape, by_key[key]) for key in keys} for name in MOMENTS}
    found[_MASTER] = {key: _whole(_MASTER, key, weights[key].shape, by_key[key]) for key in with_masters}
    return _step(run, placed), found


def _whole(name: str, key: str, shape: Shape, parts: Sequence[Placed]) -> Tensor:
    """One of Adam's tensors for the whole weight `key`. Of the copies on several ranks, the first one counts."""
    parts = [part for part in parts if name in part.state]
    tiles: dict[Shape, Tile] = {}
    for shard, state, start in parts:
        for number, offsets in enumerate(shard.offsets):
            opened = functools.partial(state[name].reshaped, shard.sizes, start + number * math.prod(shard.sizes))
            tiles.setdefault(offsets, Tile(offsets, shard.sizes, opened))
    if sum(math.prod(tile.sizes) for tile in tiles.values()) != math.prod(shape):
        raise CheckpointError(f"the optimizer's {name} does not cover {key}. A rank's part may be missing.")
    return values_of(tiled(shape, parts[0].state[name].dtype, list(tiles.values())))


def _step(run: Run, placed: Sequence[Placed]) -> int:
    """FusedAdam counts in its groups, and torch's Adam in each parameter's state. The iteration is the last resort."""
    groups = parameter_groups(list(run.contents.unnamed_optimizer.values()))
    steps = [group["step"] for group in groups if group.get("step") is not None]
    steps += [first.state["step"] for first in placed[:1] if "step" in first.state]
    step = steps[0] if steps else run.contents.tree["iteration"]
    return int(step.read().item() if isinstance(step, Tensor) else step)


def _is_of_experts(optimizer: Saved) -> bool:
    """Experts that are spread otherwise than the other weights have the last optimizer of a chain to themselves."""
    return any(group.get("is_expert_parallel") for group in parameter_groups(optimizer))


def _share(chunks: list[list[Shard]], of_experts: bool, has_expert_optimizer: bool) -> list[list[Shard]]:
    return [[s for s in chunk if (s.is_expert and has_expert_optimizer) == of_experts] for chunk in chunks]


def _from_chunks(entries: Mapping[str, Saved], sharding: Sharding) -> Iterator[Placed]:
    """The distributed optimizer in a `torch_dist` checkpoint."""
    optimizers: dict[tuple[int, int], dict[str, Saved]] = collections.defaultdict(dict)
    for key, value in entries.items():
        if found := _KEY.fullmatch(key):
            optimizers[int(found[1] or 0), int(found[2])][found[3]] = value
    buffers: dict[tuple[bool, int], list[_Buffer]] = collections.defaultdict(list)
    for (_, index), own in sorted(optimizers.items()):
        stored = _joined_buffers(own["param_state"][0]) if "param_state" in own else _bucketed_buffers(own)
        buffers[_is_of_experts(own.get("optimizer")), index] += stored
    for (of_experts, index), stored in buffers.items():
        chunks = sharding.chunks(sharding.rank(index, of_experts))
        yield from _from_buffers(stored, _share(chunks, of_experts, any(flag for flag, _ in buffers)))


def _bucketed_buffers(entries: Mapping[str, Saved]) -> list[_Buffer]:
    buckets: dict[tuple[int, str], dict[int, State]] = collections.defaultdict(dict)
    for key, value in entries.items():
        if (found := _BUCKET.fullmatch(key)) and isinstance(value, Tensor):
            state = buckets[int(found[1]), found[2]].setdefault(int(found[3]), {})
            state[_MASTER if found[4] == "param" else found[4]] = value
    return [_Buffer("int8" in dtype, [own[i] for i in sorted(own)]) for (_, dtype), own in sorted(buckets.items())]


def _joined_buffers(saved: Mapping[Saved, Saved]) -> list[_Buffer]:
    """What the first data-parallel rank gathered from the others."""
    if not saved.get("buckets_coalesced"):
        raise CheckpointError(f"the distributed optimizer's state is in the form of a release before 0.6. {_ADVICE}")
    buffers = []
    for index in sorted(key for key in saved if isinstance(key, int)):
        for dtype, tensors in saved[index].items():
            state = {_MASTER if name == "param" else name: t for name, t in tensors.items() if isinstance(t, Tensor)}
            buffers.append(_Buffer("int8" in str(dtype), [state], is_joined=True))
    return buffers


def _from_buffers(buffers: Sequence[_Buffer], chunks: list[list[Shard]]) -> Iterator[Placed]:
    for is_fp8 in (False, True):
        stored = [buffer for buffer in buffers if buffer.is_fp8 == is_fp8]
        expected = [shards for chunk in chunks if (shards := [s for s in chunk if s.is_fp8 == is_fp8])]
        if len(stored) != len(expected):
            raise CheckpointError(
                f"a rank's optimizer has {len(stored)} buffers, where its settings give {len(expected)}. {_ADVICE}"
            )
        for buffer, shards in zip(stored, expected, strict=True):
            yield from _from_buffer(buffer, shards)


def _from_buffer(buffer: _Buffer, shards: Sequence[Shard]) -> Iterator[Placed]:
    """A buffer has its parameters in reverse, because that is how their gradients arrive."""
    waiting = list(shards)
    for state in buffer.buckets:
        (length,) = state["exp_avg"].shape
        origin = 0  # of the present bucket, where several were saved as one
        position = 0
        while waiting:
            start = position + (origin - position) % _ALIGNMENT
            if buffer.is_joined and start > position and state[_MASTER].read_box((slice(position, start),)).any():
                start = origin = position  # padding would be zero, so another bucket starts here
            if start + waiting[-1].size > length:
                break
            position = start + waiting[-1].size
            yield Placed(waiting.pop(), state, start)
        if length - position >= _ALIGNMENT:
            raise CheckpointError(f"a bucket of the optimizer has {length - position} values too many. {_ADVICE}")
    if waiting:
        raise CheckpointError(f"the optimizer has no room for {abridged(shard.key for shard in waiting)}. {_ADVICE}")


def _from_rank(saved: Saved, file: Path, chunks: list[list[Shard]], weights: Mapping[str, Tensor]) -> Iterator[Placed]:
    """One `mp_rank_*` folder. `file` is where a distributed optimizer has its tensors."""
    chain = saved if isinstance(saved, list) else [saved]
    flags = [_is_of_experts(optimizer) for optimizer in chain]
    if any(is_optimizer(optimizer.get("optimizer", optimizer)) for optimizer in chain if optimizer):
        yield from _from_groups(chain, [shard for chunk in chunks for shard in chunk], weights)
        return
    if not file.exists():  # only the first of the ranks that share a state writes it
        return
    gathered = torch_save.read(open_file(file))
    buffers: dict[bool, list[_Buffer]] = collections.defaultdict(list)
    for of_experts, own in zip(flags, gathered if isinstance(gathered, list) else [gathered], strict=False):
        if own:
            buffers[of_experts] += _joined_buffers(own)
    for of_experts, stored in buffers.items():
        yield from _from_buffers(stored, _share(chunks, of_experts, any(flags)))


def _from_groups(chain: Sequence[Saved], shards: Sequence[Shard], weights: Mapping[str, Tensor]) -> Iterator[Placed]:
    """Adam's own state dict. Each group keeps the model's order, and the master weights tell the groups apart."""
    queues: list[collections.deque[State]] = []
    for optimizer in filter(None, chain):
        adam = optimizer.get("optimizer", optimizer)
        masters = optimizer.get("fp32_from_fp16_params")
        for number, group in enumerate(adam["param_groups"]):
            states = [adam["state"][i] for i in group["params"]]
            if masters:
                states = [state | {_MASTER: master} for state, master in zip(states, masters[number], strict=True)]
            queues.append(collections.deque(states))

    def has_values_of(shard: Shard, state: State) -> bool:
        weight = weights[shard.key].read_box(box_at(shard.offsets[0], shard.sizes))
        return _MASTER in state and _agree(state[_MASTER].reshaped(shard.sizes).read(), weight)

    for shard in shards:
        fitting = [queue for queue in queues if queue and queue[0]["exp_avg"].shape == shard.shape]
        if len(fitting) > 1:
            fitting = [queue for queue in fitting if has_values_of(shard, queue[0])]
        if not fitting:
            raise CheckpointError(f"it is not certain which of the optimizer's tensors go with {shard.key}. {_ADVICE}")
        yield Placed(shard, fitting[0].popleft(), 0)
    if left := sum(map(len, queues)):
        raise CheckpointError(f"a rank's optimizer has {left} parameters more than its model. {_ADVICE}")
