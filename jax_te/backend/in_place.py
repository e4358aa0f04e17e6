"""A Mosaic GPU kernel that writes into some of its inputs. Importing this module loads Pallas.

The public way is a `jax.Ref`. But that gives the program an effect, which a custom partitioning rule must not have.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import config
from jax._src.pallas import mpmd
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend.ptx import Ref

Refs = dict[str, Ref]
Arrays = dict[str, jax.Array]


def launch(
    body: Callable[[Refs, Refs, Refs], None],
    mesh: plgpu.Mesh,
    params: plgpu.CompilerParams,
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    scratch: Mapping[str, Any],
    updated: Arrays,
    inputs: Arrays,
) -> Arrays:
    """As `plgpu.kernel` would run `body(inputs, outputs, scratch)`. The `updated` arrays are further outputs."""

    def with_scratch(_: Refs, ins: Refs, updated_outs: Refs, outs: Refs) -> None:
        run = functools.partial(body, ins, outs | updated_outs)
        pl.run_scoped(run, scratch, collective_axes=mesh.thread_name or ())

    @jax.custom_batching.sequential_vmap
    def call(updated: Arrays, inputs: Arrays) -> Arrays:
        shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in updated.items()}
        with config._check_vma(False):  # as in `plgpu.kernel`
            made: tuple[Arrays, Arrays] = mpmd._mpmd_map(
                [(mesh, with_scratch)],
                (shapes, dict(outputs)),
                input_output_aliases={index: index for index in range(len(updated))},
                compiler_params=params,
                interpret=config.pallas_tpu_interpret_mode_context_manager.value or False,  # a GPU's too
                name=mesh.kernel_name,
            )(updated, inputs)
        results, others = made
        return others | results

    # XLA lets a kernel read a slice, or write one, where it lies. It then forgets that the two were one buffer.
    made = call(jax.lax.optimization_barrier(updated), inputs)
    return made | jax.lax.optimization_barrier({name: made[name] for name in updated})
