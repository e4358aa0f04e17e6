"""What the words of one command say about FP8, gathered a word at a time. Words that say nothing are dropped."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from torch_shim.configs import fp8_names
from torch_shim.configs.shell.values import FP8_FLAG, GAP, Argument, Risk, Unknown
from torch_shim.formats import config

# TE reads these when it is imported, whichever trainer runs it.
POWER_2_SCALES = "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES"
FP32_SCALES = "NVTE_FP8_BLOCK_SCALING_FP32_SCALES"
# These too, as the defaults of its NVFP4 recipe's fields.
NVFP4_VARIABLES = {
    "NVTE_NVFP4_DISABLE_RHT": "disable_rht",
    "NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING": "disable_stochastic_rounding",
    "NVTE_NVFP4_DISABLE_2D_QUANTIZATION": "disable_2d_quantization",
    "NVTE_NVFP4_ROW_SCALED_ACTIVATION": "row_scaled_activation",
    "NVTE_NVFP4_4OVER6": "nvfp4_4over6",
}
TRAINERS_VARIABLE = re.compile(
    "|".join([POWER_2_SCALES, FP32_SCALES, *NVFP4_VARIABLES, r"ACCELERATE_(MIXED_PRECISION|FP8_\w+)"])
)
FILE_FLAG = re.compile(r"config(_(file|name|path))?|yaml_cfg|cn|(te_precision|kitchen)_config_file")

_FLAG = re.compile(r"--(?P<name>[\w.-]+)(?:=(?P<value>.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}(?P<name>[A-Za-z_][\w.]*)=(?P<value>.*)", re.DOTALL)
_TRAINING_FLAGS = {"bf16", "fp16", "tensor_model_parallel_size", "num_layers", "micro_batch_size", "transformer_impl"}
_SWITCH = re.compile(r"bf16|fp16|no_fp8.*|fp4_param_gather|fp8_(hybrid|e4m3|param_gather|use_autocast.*)")
# The flags whose names show that a value follows. After any other flag, an unknown word may be more flags.
_TAKES_A_VALUE = re.compile(
    r"(?!(no|use|is|enable|disable|allow|auto|legacy|override|freeze|export|exit_on|biencoder)_)(\w*_)?"
    r"(paths?|dir|file|folder|root|output|checkpoint|ckpt|model|tokenizer|dataset|prefix|split|pattern|name|project"
    r"|entity|id|tag|type|format|style|backend|size|len|length|layers|heads|groups|experts|position_embeddings|channels"
    r"|iters|iterations|steps|samples|epochs|interval|mins|minutes|workers|seed|lr|rate|decay|dropout|std|beta\d?|eps"
    r"|coeff|factor|base|percent|fraction|topk|rank|nodes|nnodes|node|addr|port|ip|endpoint|processes|machines"
    r"|notes?|comment|description|[tpce]p)"
    r"|save|load|clip_grad|(num|max|min)_\w+"
)
_FREE_TEXT = re.compile(r"(\w*_)?(name|notes?|comment|description|tag)")
_NAMED_FOR_FLAGS = re.compile(r"(?i)\w*(args|opt(ion)?s|flags|extra|fp8|precision)")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_SHELL_OR_ITS_SCRIPT = re.compile(r".*\.(sh|slurm|sbatch)|(.*/)?((ba|z)?sh|sbatch)")
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_DROPS_THE_ENVIRONMENT = re.compile(r"(.*/)?(ssh|sudo|docker|podman)|--export.*|-i|--ignore-environment|--cleanenv")

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Flags:
    """A summary of a command's words so far.

    Attributes:
      settings: Each flag or override that bears on the recipe, as a name in lower_snake_case and a value.
      before_program: How many of the settings come before the program, and so are the launcher's.
      variables: The variables of TE and Accelerate that words set, as in `env NAME=1`.
      program: The Python file or module that the command runs.
      other_script: A shell, or a script for one, that the command runs.
      is_training: Whether it has a flag that every Megatron-LM run has, or states a 16-bit precision.
      is_accelerate: Whether it is `accelerate launch`.
      may_drop_variables: Whether a word such as `ssh` may keep the script's variables from the program.
      nested: A word that holds another training command or its flags, as after `bash -c`.
      doubt: The first unknown text that may be an FP8 flag or its value.
      doubted_setting: The setting whose value `doubt` is, if it is one's.
      launcher_doubt: Like `doubt`, but before the program, where it matters only to Accelerate.
      waiting: The last word, if it is a flag whose value may follow.
      previous: The last word, if it says what the next one is, as `python` and `-m` do. None before the first word.
    """

    settings: Pairs = ()
    before_program: int = 0
    variables: Pairs = ()
    program: str | None = None
    other_script: str | None = None
    is_training: bool = False
    is_accelerate: bool = False
    may_drop_variables: bool = False
    nested: str | None = None
    doubt: Unknown | None = None
    doubted_setting: str | None = None
    launcher_doubt: Unknown | None = None
    waiting: str | None = None
    previous: str | None = None

    def after(self, word: Argument) -> Flags:
        """The summary once one more word is read."""
        flags = self._with_doubt(word)._with_hidden_flags(word.text)
        if self.waiting and _is_value(self.waiting, word.text):
            flags = flags._with_setting(self.waiting, word.text)
            if not _bears_on_recipe(self.waiting, word.text):  # as in `--standalone train.py`
                flags = flags._with_program(word.text)
        else:
            flags = flags.ended()._with_word(word.text)
        return replace(flags, previous=_role(word.text))

    def ended(self) -> Flags:
        """The summary if no value follows the last word."""
        return self._with_setting(self.waiting, "true") if self.waiting else self

    def _with_word(self, text: str) -> Flags:
        flags = self
        if not self.program and _DROPS_THE_ENVIRONMENT.fullmatch(text):
            flags = replace(flags, may_drop_variables=True)
        found = _FLAG.fullmatch(text) or _OVERRIDE.fullmatch(text)
        if not found:
            return flags._with_program(text)
        if TRAINERS_VARIABLE.fullmatch(found["name"]):
            return replace(flags, variables=(*flags.variables, (found["name"], found["value"])))
        if found["name"].startswith("NVTE_"):
            return flags
        name = config.snake_case(found["name"])
        if found["value"] is None:
            return replace(flags, waiting=name)
        return flags._with_setting(name, found["value"])

    def _with_setting(self, name: str, value: str) -> Flags:
        flags = replace(self, waiting=None, is_training=self.is_training or name in _TRAINING_FLAGS)
        if not _bears_on_recipe(name, value):
            return flags
        if FILE_FLAG.fullmatch(name):
            value = "a file"  # which one makes no difference
        return replace(flags, settings=(*flags.settings, (name, value)))

    def _with_program(self, text: str) -> Flags:
        lowered = text.lower()
        if self.program:
            return self
        if lowered.endswith(("accelerate-launch", "accelerate.commands.launch")):
            return replace(self, is_accelerate=True)
        if lowered == "launch" and self.previous == "accelerate":
            return replace(self, is_accelerate=True)
        if _SHELL_OR_ITS_SCRIPT.fullmatch(lowered):
            return replace(self, other_script=text)
        is_module = self.previous == "-m" and text not in _LAUNCHER_MODULES
        is_unknown_file = self.previous == "python" and text == GAP
        if not (lowered.endswith(".py") or is_module or is_unknown_file):
            return self
        if self.is_training:  # the program came earlier, under a name that does not show it
            return self
        return replace(self, program=text, before_program=len(self.settings))

    def _with_hidden_flags(self, text: str) -> Flags:
        """Note a word that holds settings in a form that is not read, such as a whole command."""
        if self.nested or (self.waiting and _FREE_TEXT.fullmatch(self.waiting)):
            return self
        is_command = re.search(r"\s", text) and (FP8_FLAG.search(text) or re.search(r"--(bf|fp)16\b", text))
        names_a_variable = TRAINERS_VARIABLE.search(text) and not TRAINERS_VARIABLE.fullmatch(text.partition("=")[0])
        is_bare_variable = TRAINERS_VARIABLE.fullmatch(text)
        is_file_of_flags = text.startswith("@") and self.program
        if is_command or names_a_variable or is_bare_variable or is_file_of_flags:
            return replace(self, nested=text)
        if not self.program and re.search(r"\s\S+\.py\b", text):
            return replace(self, other_script=text)
        return self

    def _with_doubt(self, word: Argument) -> Flags:
        if word.unknown is None or self.doubt:
            return self
        setting = self._setting_of(word.text)
        if _may_bear_on_recipe(setting):
            return replace(self, doubt=word.unknown, doubted_setting=setting)
        if word.unknown.risk is Risk.FP8_FLAGS:
            return replace(self, doubt=word.unknown)
        if not self._may_be_flags(word.text, word.unknown):
            return self
        if self.program or self.is_training:
            return replace(self, doubt=word.unknown)
        return replace(self, launcher_doubt=self.launcher_doubt or word.unknown)

    def _setting_of(self, text: str) -> str:
        """The name of the setting or variable whose value a word may hold, or "" if there is none."""
        found = _FLAG.fullmatch(text) or _OVERRIDE.fullmatch(text)
        if not found:
            return self.waiting or ""
        return found["name"] if found["name"].startswith("NVTE_") else config.snake_case(found["name"])

    def _may_be_flags(self, text: str, unknown: Unknown) -> bool:
        """Whether a partly unknown word may be flags, and not one value or path."""
        if _FLAG.fullmatch(text) or _OVERRIDE.fullmatch(text):
            return False
        if text.startswith("--") or "=" in text.partition("/")[0]:  # the name of the setting is unknown
            return True
        if unknown.risk is Risk.NO_FLAGS or "/" in text or text.lower().endswith(".py"):
            return False
        if _NAMED_FOR_FLAGS.fullmatch(unknown.variable) or re.match(r"\$\{?[@*]", unknown.place.source):
            return True
        if self.previous in (None, "python", "-m") and not self.program:  # it is the command or the program
            return False
        if not self.waiting or _SWITCH.fullmatch(self.waiting):
            return True
        is_named_for_the_flag = unknown.variable.lower() == self.waiting  # as in `--task $TASK`
        return not is_named_for_the_flag and not _TAKES_A_VALUE.fullmatch(self.waiting)


def _role(text: str) -> str:
    if _PYTHON.fullmatch(text):
        return "python"
    if text.lower().rpartition("/")[2] == "accelerate":
        return "accelerate"
    return "-m" if text == "-m" else ""


def _is_value(flag: str, text: str) -> bool:
    """Whether a word is the value of the flag before it."""
    if text.startswith("--"):
        return False
    if _SWITCH.fullmatch(flag):
        return isinstance(config.literal(text), int)  # as in `--bf16 True`
    return bool(_FREE_TEXT.fullmatch(flag)) or not _OVERRIDE.fullmatch(text)


def _bears_on_recipe(name: str, value: str) -> bool:
    return bool(FILE_FLAG.fullmatch(name)) or fp8_names.is_related(name, value)


def _may_bear_on_recipe(name: str) -> bool:
    """Whether a setting or a variable bears on the recipe for some value."""
    if name.startswith("NVTE_"):
        return bool(TRAINERS_VARIABLE.fullmatch(name))
    return fp8_names.is_related(name, "fp8")
