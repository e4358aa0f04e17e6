import pickle
import subprocess
import sys

from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend.moved_modules import MOVED


def test_a_pickle_that_names_the_old_modules_opens():
    layer = tenn.TransformerLayer(2, 2, 1, rngs=nnx.Rngs(0))
    tenn.freeze_weights(layer)
    others = tenn.GroupedLinear(1, 2, 2, rngs=nnx.Rngs(0)), tenn.GroupBatchNorm(2), tenn.RotaryPositionEmbedding(2)
    data = pickle.dumps((te.ScalingState.create(), layer, others, te.explain(abs, 1)), protocol=2)
    for old, new in MOVED.items():
        assert f"{new}\n".encode() in data
        data = data.replace(f"{new}\n".encode(), f"{old}\n".encode())
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer)[0].amax_history.shape == (1024, 5)"
    subprocess.run([sys.executable, "-c", script], input=data, check=True)
