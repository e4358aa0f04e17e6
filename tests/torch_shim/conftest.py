import dataclasses
import enum
import sys
import types
from typing import NamedTuple

import pytest

RECIPES = "transformer_engine.common.recipe"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def install(monkeypatch):
    """Make classes or functions importable from a module that need not exist, so that Python pickles them by name."""
    made = {}

    def install(module, *members):
        for end in range(1, module.count(".") + 2):
            name = ".".join(module.split(".")[:end])
            monkeypatch.setitem(sys.modules, name, made.setdefault(name, types.ModuleType(name)))
        for member in members:
            member.__module__, member.__qualname__ = module, member.__name__
            setattr(made[module], member.__name__, member)
        return made[module]

    return install


@pytest.fixture
def te_recipes(install):
    """Classes that pickle as the recipes of TE 2.2 to 2.14 do."""

    class _FormatHelper(NamedTuple):
        max_fwd: float
        max_bwd: float

    class Format(enum.Enum):
        E4M3 = _FormatHelper(448, 448)
        HYBRID = _FormatHelper(448, 57344)
        E2M1 = _FormatHelper(6, 6)

    @dataclasses.dataclass
    class MMParams:
        use_split_accumulator: bool = True

    @dataclasses.dataclass
    class QParams:
        power_2_scale: bool = False
        amax_epsilon: float = 0.0
        random_hadamard_transform: bool = False
        stochastic_rounding: bool = False
        fp4_2d_quantization: bool = False

    @dataclasses.dataclass
    class DelayedScaling:
        margin: int = 0
        fp8_format: Format = Format.HYBRID
        amax_history_len: int = 4
        amax_compute_algo: object = "max"
        scaling_factor_compute_algo: object = None
        reduce_amax: bool = True
        fp8_dpa: bool = False
        fp8_mha: bool = False

    @dataclasses.dataclass
    class Float8CurrentScaling:
        use_power_2_scales: bool = False
        fp8_format: Format = Format.HYBRID
        fp8_gemm_fprop: MMParams = dataclasses.field(default_factory=lambda: MMParams(False))
        fp8_quant_fwd_inp = fp8_quant_fwd_weight = fp8_quant_bwd_grad = QParams()

    @dataclasses.dataclass
    class NVFP4BlockScaling:
        disable_rht: bool = False
        disable_stochastic_rounding: bool = False
        disable_2d_quantization: bool = False
        fp4_format: Format = Format.E2M1
        fp8_format: Format = Format.E4M3

        def __post_init__(self):
            mixes, is_random = not self.disable_rht, not self.disable_stochastic_rounding
            self.fp4_quant_fwd_inp = QParams(random_hadamard_transform=mixes)
            self.fp4_quant_fwd_weight = QParams(fp4_2d_quantization=not self.disable_2d_quantization)
            self.fp4_quant_bwd_grad = QParams(random_hadamard_transform=mixes, stochastic_rounding=is_random)

    return install(
        RECIPES, _FormatHelper, Format, MMParams, QParams, DelayedScaling, Float8CurrentScaling, NVFP4BlockScaling
    )
