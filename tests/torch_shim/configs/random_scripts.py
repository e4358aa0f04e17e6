"""Seeded random launch scripts. They call only bash's builtins and the functions of `STUBS`."""

import random

# `python` writes its words and TE's variable to descriptor 9, so that no pipe or redirection of a script loses them.
STUBS = r"""
python() {
  local power=
  [[ ${NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES@a} == *x* ]] && power=$NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES
  { printf '%s\37' "$power" "$@"; printf '\36'; } >&9
}
torchrun() { shift 2; python "$@"; }
probe() { return $((COIN >> $1 & 1)); }
mkdir() { :; }
tee() { :; }
date() { echo 0101; }
cat() { echo "$FROM_FILE"; }
"""
POWER = "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES"
FP8_FLAGS = ["--fp8-format hybrid", "--fp8-format=e4m3", "--fp8-recipe tensorwise", "--fp8-margin 1", "--fp8-margin 2"]
OTHER_FLAGS = ["--lr 1", "--swiglu", "--save $LOG/$MODE-x/$N", "--seed $((N + 1))", "--log-interval=5"]
SETTINGS = {"MODE": ["fp8", "bf16", "fp8_e4m3", ""], "N": ["0", "1", "2", "10"], "FORMAT": ["hybrid", "e4m3"]}


class Writer:
    """Writes scripts. Unless `wild`, they keep to what is evaluated exactly, and to what cannot touch the recipe."""

    def __init__(self, seed, wild):
        self.random = random.Random(seed)
        self.wild = wild
        self.functions = []

    def pick(self, *options):
        return self.random.choice(options)

    def script(self):
        lines = [f"{name}={self.pick(*options)}" for name, options in SETTINGS.items()]
        lines += ['A=""', f'B="{self.flags()}"', "ARGS=()", "LOG=logs"]
        lines += [self.statement(depth=0) for _ in range(self.random.randint(2, 7))]
        return "\n".join([*lines, self.launch(), self.harmless()]) + "\n"

    def flags(self):
        return self.pick(*FP8_FLAGS, *FP8_FLAGS[:2], "--fp8-format $FORMAT", *OTHER_FLAGS)

    def launch(self):
        words = [self.pick("python", "torchrun --nnodes $N", f"{POWER}=1 python"), "train.py", "--bf16"]
        words += [self.pick("$A", "${A}", "${A:---lr 2}", "${A:+$B}", "$A $B")]
        words += [self.pick('"${ARGS[@]}"', "${ARGS[@]}", "${ARGS[*]}")]
        words += [self.pick("", "", self.flags(), '--name "a $MODE #1"', "${N:+--fp8-margin $N}")]
        end = self.pick("", "", " > log 2>&1", " 2>&1 | tee log", " || exit 1", " # --fp8-format e4m3")
        return self.pick(" ", " \\\n    ").join(filter(None, words)) + end

    def block(self, depth):
        return "\n".join(self.statement(depth + 1) for _ in range(self.random.randint(1, 2)))

    def statement(self, depth):
        kinds = [self.assignment, self.assignment, self.harmless]
        if depth < 2:
            kinds += [lambda: self.branches(depth)] * 2
        if self.wild and depth < 3:
            kinds += [self.unevaluated, lambda: self.compound(depth)]
        return self.pick(*kinds)()

    def assignment(self):
        name = self.pick(*SETTINGS)
        value = self.pick(*SETTINGS[name])
        flags = self.flags()
        return self.pick(
            f"{name}={value}",
            f"export {name}='{value}'",
            f'{name}="${{{name}:-{value}}}"',
            f"{name}=${{UNSET_{name}-{value}}}",
            f': "${{{name}:={value}}}"',
            f'A="{flags}"',
            f'A="$A {flags}"',
            f'A+=" \\\n  {flags}"',
            "A=$B",
            "A=",
            f'B="{flags}" A="$A $B"',
            f"ARGS=({flags})",
            f"ARGS+=(\n  {flags}  # it's\n)",
            f'ARGS=("${{ARGS[@]}}" $A {flags})',
            'A="${ARGS[*]}"',
            "unset A",
            f"export {POWER}={self.pick(0, 1)}",
            f"{POWER}=1",
            f"unset {POWER}",
        )

    def harmless(self):
        return self.pick(
            'mkdir -p "$LOG/$(date +%F)"',
            'echo "flags: $A --fp8-format e4m3" > notes',
            "echo a | tee b | tee c",
            "LOG=$LOG/$MODE-x/$N",
            "LOG=logs/`date`",
            'if probe 0; then LOG="$LOG/b"; fi',
            'probe 1 && A="$A --log-interval 1"; :' if self.wild else "probe 1 && echo yes",
            'for i in 1 2; do echo "$i"; done',
            'say() { echo "$*" >&2; }\nsay hello',
            "cat <<END\nit's $MODE: --fp8-format e4m3\nEND",
            "# A=--fp8-format=e4m3 \\\n:",
            "set -o pipefail",
        )

    def test(self):
        mode = self.pick("fp8", "bf16")
        tests = [
            f'[ "$MODE" = {mode} ]',
            f'[ "x$MODE" != "x{mode}" ]',
            f"[[ $MODE == {mode}* ]]",
            f'[[ $MODE == "{mode}*" || $N -gt 1 && -n $MODE ]]',
            f"[[ ! $MODE = {mode} ]]",
            f"[ $N {self.pick('-eq', '-ne', '-lt', '-ge')} 1 ]",
            f'[ "$N" = 1 -o "$MODE" = {mode} ]',
            '[ -z "$MODE" ]',
            "[ -n $MODE ]",
            'test ! "$MODE"',
            f"(( N {self.pick('', '> 1', '== 1')} ))",
            "true",
            "false",
        ]
        if self.wild:
            tests += [f"probe {self.pick(0, 1, 2)}", '[ "$1" = fp8 ]', "[ -f log ]", "(( N % 2 ))", "[[ $MODE =~ 8 ]]"]
        test = self.pick("", "", "! ") + self.pick(*tests)
        return self.pick(test, test, f"{test} && {self.pick(*tests)}", f"{test} ||\n  {self.pick(*tests)}")

    def branches(self, depth):
        test = self.test()
        first = self.block(depth)
        second = self.block(depth)
        return self.pick(
            f"if {test}; then\n{first}\nfi",
            f"if {test}\nthen\n{first}\nelse\n{second}\nfi",
            f"if {test}; then\n{first}\nelif {self.test()}; then\n{second}\nfi",
            f"{test} && {self.assignment()}",
            f"{test} && {self.assignment()} || {self.assignment()}",
            f"{test} || {{\n{first}\n}}",
            f"if {test}; then\n{self.launch()}\nexit 0\nfi",
            f'case "$MODE" in\n  fp8|"")\n{first}\n;;\n  *16) ;;\n  *)\n{second}\n;;\nesac',
        )

    def compound(self, depth):
        body = self.block(depth)
        name = f"f{len(self.functions)}"
        self.functions.append(name)
        test = self.test()
        return self.pick(
            f"{name}() {{\n{body}\n}}\n{self.pick(name, f'MODE=fp8 {name}', f'{name} fp8', ':')}",
            f"function {name} {{\n{test} && return\n{body}\n}}\n{name}",
            f'{name}() {{\nlocal A="{self.flags()}" MODE=${{1:-bf16}}\n{body}\n}}\n{name} fp8',
            f"{name}() {{\n{body}\n{test} && {{ {self.launch()}\nexit; }}\n}}\nCALL={name}\n$CALL",
            f"(\n{body}\n)",
            f"( {test} && exit\n{body}\n{self.launch()}\n)",
            f"{{\n{body}\n}} | tee log",
            f"for N in 0 1; do\n{body}\ndone",
            f"for MODE in fp8 bf16; do\n{test} && {self.pick('break', 'continue')}\n{body}\ndone",
            f"while {test}; do\n{body}\nbreak\ndone",
            f"case $MODE in\n  fp8)\n{body}\n;&\n  bf16) {self.assignment()}\n;;\nesac",
            f"OUT=$(\n{self.assignment()}\n{self.launch()}\n)",
        )

    def unevaluated(self):
        flags = self.flags()
        return self.pick(
            f"eval 'A=\"{flags}\"'",
            "source ./more",
            "A=$(cat file)",
            f'A=$(echo "{flags}")',
            'A="$A $*"',
            "MODE=${1:-$MODE}; set -- fp8; MODE=${1:-bf16}",
            "A=${B/hybrid/e4m3}",
            "MODE=${MODE%_*}",
            f'read -r A <<< "{flags}"',
            f'printf -v A %s "{flags}"',
            "ARGS[0]=--fp8-format=e4m3",
            "unset 'ARGS[0]'",
            "ARGS=--swiglu",
            "A=$ARGS",
            "(( N++ ))",
            "let N=N+1",
            ": $((N = 2))",
            "declare -n REF=A; REF=--fp8-format=e4m3",
            "declare -u MODE",
            "NAME=B; A=${!NAME}",
            f'export "A={flags}"',
            f'command export A="{flags}"',
            "IFS=,",
            "ARGS+=(--fp8-{format=e4m3,margin=2})",
            "set -a",
            f"export -n {POWER}",
            f'A="{flags}" mkdir x',
            f'A="{flags}" &\nwait',
            f'eval "python train.py --bf16 {flags}"; exit',
            "probe 2 && exit",
        )


VARIABLES = """A=a; B=" b  c "; C=; unset D; L=(x "y z" ""); E=()\n"""
_EXPANSIONS = ["$A", "${A}", "$B", "${B}", "$C", "${D}", "${L[@]}", "${L[*]}", "$L", "${L[1]}", "${E[@]}", "${E[*]}"]
_TEXTS = [
    "a",
    "--f",
    "-x",
    "/",
    ".",
    "=",
    "1",
    ":",
    "+",
    "%",
    "@",
    ",",
    "é",
    "\\ ",
    "\\$",
    '\\"',
    "\\\\",
    "\\\n",
    "\\a",
]


def random_word(generator, depth=0, quoted=False):
    """A word with quotes, escapes and expansions of `VARIABLES`."""
    parts = []
    for _ in range(generator.randint(1, 3)):
        options = [generator.choice(_TEXTS), generator.choice(_EXPANSIONS), generator.choice(_EXPANSIONS)]
        if quoted:
            options.append(generator.choice([" ", "  ", "\n", "'", " #", ";", " \\\n  "]))
        else:
            options.append(generator.choice(["''", '""', "'$A \" #'", "$'a\\tb'", "a#"]))
        if depth < 2 and not quoted:
            options += [f'"{random_word(generator, depth + 1, quoted=True)}"'] * 2
        if depth < 1:
            operator = generator.choice([":-", "-", ":+", "+"])
            options.append(f"${{{generator.choice('ACD')}{operator}{random_word(generator, depth + 1)}}}")
        parts.append(generator.choice(options))
    return "".join(parts)
