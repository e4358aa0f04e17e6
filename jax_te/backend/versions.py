"""What differs between the supported releases of JAX."""

import jax

MOSAIC_MIXES_FP8_TYPES = jax.__version_info__ >= (0, 11)  # whether Mosaic GPU multiplies E5M2 by E4M3
MOSAIC_LOAD_TAKES_AN_INDEX = jax.__version_info__ < (0, 11)
MOSAIC_TRACKS_INLINE_WRITES = jax.__version_info__ >= (0, 12)  # and refuses those to a kernel's inputs
MOSAIC_STORES_WHOLE_SECTORS = jax.__version_info__ >= (0, 12)  # of global memory, unless it is told otherwise
