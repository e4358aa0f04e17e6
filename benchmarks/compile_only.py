"""A language model's training step, compiled for GPUs that need not be there: its memory, kernels and collectives.

It takes JAX's CUDA plugin, and no GPU. Run: JAX_PLATFORMS=cpu python -m benchmarks.compile_only llama-70b data=64
"""

import argparse
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax._src import xla_bridge  # the public `topologies` asks for a GPU

import jax_te as te
from benchmarks import decoder
from benchmarks.workloads import MODELS, ModelShape
from jax_te.backend import devices
from jax_te.diagnostics.explanation import explain_text
from jax_te.nnx.models.sharding import batch_spec

SHAPES = MODELS | {"llama-70b": ModelShape(8192, 28672, 80, 64, 8, 128, 128256, batch=64, seq=8192, tied=False)}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What XLA has to know of a card. Sizes are in bytes, and threads and shared memory are one multiprocessor's."""

    capability: tuple[int, int]
    multiprocessors: int
    ghz: float
    threads: int
    shared_memory: int
    memory: int
    bytes_a_second: int
    l2_cache: int

    def target_config(self):
        major, minor = self.capability
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        return f"""
platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 19 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: {self.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: {self.ghz}  threads_per_warp: 32
  threads_per_block_limit: 1024  threads_per_core_limit: {self.threads}
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {self.shared_memory - 1024}
  shared_memory_per_core: {self.shared_memory}
  device_memory_size: {self.memory}  memory_bandwidth: {self.bytes_a_second}  l2_cache_size: {self.l2_cache}
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"  dnn_version: "9.19.0"
}}
"""


H100 = Gpu((9, 0), 132, 1.98, 2048, 228 << 10, 84942979072, 3352320000000, 50 << 20)
GPUS = {
    "h100": H100,
    "b200": Gpu((10, 0), 148, 1.965, 2048, 228 << 10, 178 << 30, 7672 * 10**9, 126 << 20),
    "rtx5090": Gpu((12, 0), 170, 2.41, 1536, 100 << 10, 31 << 30, 1792 * 10**9, 96 << 20),
    "rtx4090": Gpu((8, 9), 128, 2.52, 1536, 100 << 10, 23 << 30, 1008 * 10**9, 72 << 20),
}
RECIPES = {
    "bf16": None,
    "delayed": te.DelayedScaling(),
    "block": te.Float8BlockScaling(),
    "mxfp8": te.MXFP8BlockScaling(),
    "nvfp4": te.NVFP4BlockScaling(),
}
# Each of these would measure something on a GPU.
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}


def mesh_of(gpu=H100, /, **sizes):
    """Of such GPUs, eight to a host."""
    count = math.prod(sizes.values())
    jax.devices()  # loads the plugins
    topology = f"{-(-count // 8)}x1x8"
    hosts = xla_bridge._topology_factories["cuda"]("", target_config=gpu.target_config(), topology=topology)
    return jax.sharding.Mesh(np.reshape(hosts._make_compile_only_devices()[:count], (*sizes.values(),)), (*sizes,))


def compiled_step(mesh, shape, settings, gpu=H100, **changes):
    """For a mesh of that `gpu`."""

    def create():
        model = decoder.language_model(shape, settings, nnx.Rngs(0), **changes)
        return model, nnx.Optimizer(model, te.adamw(1e-4, state=settings.state), wrt=nnx.Param)

    def placed(variable):
        sharding = jax.NamedSharding(mesh, jax.P(*variable.get_metadata("out_sharding", ())))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), variable)

    target = devices.assume_gpu(gpu.capability, mesh.size, gpu.multiprocessors)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), target:
        state = jax.tree.map(placed, jax.eval_shape(create), is_leaf=lambda node: isinstance(node, nnx.Variable))
        batches = jax.NamedSharding(mesh, batch_spec(shape.batch))
        tokens = jax.ShapeDtypeStruct((shape.batch, shape.seq + 1), jnp.int32, sharding=batches)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state), None
        step = jax.jit(decoder.train_step, donate_argnums=0, out_shardings=shardings)
        return step.trace(state, tokens).lower(lowering_platforms=("cuda",)).compile(OPTIONS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("axes", nargs="+", metavar="NAME=SIZE", help="the mesh")
    parser.add_argument("--batch", type=int, help="the sequences of one step, on all devices together")
    parser.add_argument("--remat", action="store_true", help="keep only each layer's input for the backward pass")
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("--recipe", choices=RECIPES, default="delayed")
    options = parser.parse_args()
    gpu = GPUS[options.gpu]
    mesh = mesh_of(gpu, **{name: int(size) for name, size in (axis.split("=") for axis in options.axes)})
    shape = dataclasses.replace(SHAPES[options.model], batch=options.batch or SHAPES[options.model].batch)
    compiled = compiled_step(mesh, shape, decoder.Settings(RECIPES[options.recipe]), gpu, remat=options.remat)
    memory = compiled.memory_analysis()
    print(explain_text(compiled.as_text()))
    sizes = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
    print("\nEach device holds {:.1f} GiB of parameters and state, and {:.1f} GiB of scratch.".format(*sizes))


if __name__ == "__main__":
    main()
