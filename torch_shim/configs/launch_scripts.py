"""The recipe of a launch script or a command line: the one that every training command in it may have."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import jax_te as te
from torch_shim.configs import fp8_names, launch_flags
from torch_shim.configs.command_flags import FILE_FLAG, TRAINERS_VARIABLE, Flags
from torch_shim.configs.shell import evaluation, syntax, values
from torch_shim.configs.shell.evaluation import Command
from torch_shim.configs.shell.scope import Scope
from torch_shim.configs.shell.syntax import Place
from torch_shim.configs.shell.values import Choice, Readings, Risk, Unknown
from torch_shim.errors import MAX_CONFIG_BYTES, shortened
from torch_shim.formats import config

LIST_OF_WORDS = re.compile(r"""\s*\[\s*["'].*["']\s*,?\s*\]\s*\Z""", re.DOTALL)  # as Python or JSON prints one
_PLAIN_FLAGS = re.compile(r"\s*--[\w\s=.,:/+-]*")  # a shell would only split these at their spaces
# These start no training, whatever their arguments say.
_UTILITIES = {"cat", "cd", "chmod", "cp", "grep", "ln", "ls", "mkdir", "mv", "pip", "rm", "sed", "tee", "touch"}


def from_flags(flags: str | Iterable[object], dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    """The recipe of a script, or of one command's words. None only if they show that FP8 is off."""
    try:
        commands = _commands(flags)
        candidates = [_Candidate.of(number, each) for number, each in enumerate(commands) if not _is_utility(each)]
        return _agreed_recipe(candidates, dialect, ignore)
    except RecursionError:
        raise ValueError("its statements are nested too deep. Pass the resolved command or the checkpoint.") from None


def _commands(flags: str | Iterable[object]) -> list[Command]:
    if isinstance(flags, str):
        return _commands_of_text(flags)
    items = [config.as_typed(str(item)) for item in flags]
    if len(items) == 1:
        return _commands_of_text(items[0])
    words = []
    for item in items:
        is_flag_with_value = re.match(r"\s*--[\w-]+\s", item)
        words += item.split() if is_flag_with_value else [item]
    return [Command(Place(1, " ".join(items)), values.from_words(words), {})]


def _commands_of_text(text: str) -> list[Command]:
    if len(text) > MAX_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES} characters.")
    text = config.without_wrapping(config.as_typed(text)).replace("\r\n", "\n")
    if LIST_OF_WORDS.match(text):
        one_line = text.replace("\n", " ")
        return _commands(config.parse_mapping(f"flags: {one_line}", "the list of flags")["flags"])
    if _PLAIN_FLAGS.fullmatch(text):
        return [Command(Place(1, text), values.from_words(text.split()), {})]
    from torch_shim.configs.shell import parser  # only a script needs tree-sitter

    script = parser.parse(text)
    commands, scope = evaluation.commands_of(script)
    if commands and _name(commands[0]).startswith("--"):  # bare flags, on any number of lines
        words = tuple(piece for command in commands for piece in command.words)
        return [Command(commands[0].place, words, commands[0].environment)]
    if scope and script and all(map(_only_assigns, script)):
        return _flags_in_variables(scope, script[0].place)
    return commands


def _only_assigns(statement: syntax.Statement) -> bool:
    return isinstance(statement, syntax.Simple) and statement.words[:1] in ((), ((syntax.Literal("export"),),))


def _flags_in_variables(scope: Scope, place: Place) -> list[Command]:
    """For a file that only sets variables, for another script to use: a command for each that holds FP8 flags."""
    commands = []
    for variable in scope.variables.values():
        if values.risk_of(variable.text) is Risk.FP8_FLAGS:
            words = values.mapped(variable.text, values.split_at_spaces)
            commands.append(Command(place, words, scope.environment(place)))
    return commands


def _name(command: Command) -> str:
    words, _ = values.known_words(command.words)
    return words[0] if words else ""


def _is_utility(command: Command) -> bool:
    return _name(command) in _UTILITIES and not command.is_function


@dataclass(frozen=True)
class _Candidate:
    """A command, its position among the script's commands, and each form that its flags may take."""

    number: int
    command: Command
    readings: Readings[Flags]

    @staticmethod
    def of(number: int, command: Command) -> "_Candidate":
        return _Candidate(number, command, Readings(command.words, Flags(), Flags.after))

    @property
    def forms(self) -> list[Flags]:
        return [flags.ended() for flags in self.readings.paths]

    @property
    def programs(self) -> set[str]:
        return {program for flags in self.forms if (program := flags.program or flags.other_script)}

    @property
    def is_launch(self) -> bool:
        """Whether the command may be a training run, by what it says of precision or of the model."""
        if self.programs and "ACCELERATE_MIXED_PRECISION" in self.command.environment:
            return True
        return any(map(_is_launch, self.forms))

    def may_run_with(self, other: "_Candidate") -> bool:
        return bool(self.command.earlier >> other.number & 1 or other.command.earlier >> self.number & 1)


def _is_launch(flags: Flags) -> bool:
    if flags.is_training or flags.is_accelerate or flags.nested:
        return True
    if flags.doubt and flags.doubt.risk is Risk.FP8_FLAGS:
        return True
    if any(name == "ACCELERATE_MIXED_PRECISION" for name, _ in flags.variables):
        return True
    return any(not FILE_FLAG.fullmatch(name) for name, _ in flags.settings)


def _agreed_recipe(candidates: list[_Candidate], dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    launches = [each for each in candidates if each.is_launch]
    if not launches:  # the error for the likeliest command says the most
        launches = [each for each in candidates if each.programs] or candidates[-1:]
    if not launches:
        raise ValueError("it runs no command with flags such as --fp8-format. Pass the run's command or checkpoint.")
    recipes = [_recipe_of_launch(launch, dialect, ignore) for launch in launches]
    for launch, recipe in zip(launches, recipes, strict=True):
        if recipe != recipes[0]:
            raise launch.command.place.refusal(
                f"this command and the one on line {launches[0].command.place.line} have different recipes, "
                f"{recipe or 'no FP8'} and {recipes[0] or 'no FP8'}"
            )
    numbers = {launch.number for launch in launches}
    for other in candidates:
        if other.number in numbers:
            continue
        _check_is_no_rival(other, launches)
        if recipes[0] is None:
            _check_reads_no_other_file(other)
    return recipes[0]


def _check_reads_no_other_file(other: _Candidate) -> None:
    """FP8 is not off while another command runs a script, or reads a configuration, that may turn it on."""
    for flags in other.forms:
        is_configured = flags.program and flags.settings  # those of a command that is no launch all name files
        if is_configured or flags.other_script:
            raise other.command.place.refusal(f"`{other.command.place.excerpt}` may train by a file that is not read")


def _check_is_no_rival(other: _Candidate, launches: list[_Candidate]) -> None:
    """Raise if a program that has no telling flags may be the training, in place of the launches."""
    if not other.programs:
        return
    is_same_program = any(other.programs & launch.programs - {values.GAP} for launch in launches)
    is_only_program = not any(launch.programs for launch in launches)
    if is_same_program or is_only_program or not any(other.may_run_with(launch) for launch in launches):
        raise other.command.place.refusal(
            f"this command does not say whether FP8 is on, and may be the run in place of the one on line "
            f"{launches[0].command.place.line}"
        )


def _recipe_of_launch(launch: _Candidate, dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    """The recipe that every form of a command has."""
    first, *others = launch.readings.paths
    for other in others:
        if _substance(other.ended()) != _substance(first.ended()):
            raise values.doubt_about(launch.readings.fork(first, other), "the recipe")
    for flags in launch.forms:
        _check_is_settled(flags, launch.command)
    flags = first.ended()
    environment = _trainers_variables(flags, launch.command)
    try:
        recipe = launch_flags.recipe_of(flags, environment, dialect, ignore)
        if recipe is None:
            _check_no_exported_switch(launch.command, ignore)
    except ValueError as error:
        raise ValueError(f"line {launch.command.place.line}: {error}") from error
    unread_code = launch.command.unread_code
    if unread_code and launch_flags.depends_on_variables(recipe, flags):
        raise unread_code.refusal(f"`{unread_code.excerpt}` may export a variable that changes this kind of recipe")
    return recipe


def _substance(flags: Flags) -> tuple[object, ...]:
    """All that `launch_flags.recipe_of` reads of a command. The last of two equal flags wins."""
    programs_own = {name for name, _ in flags.settings[flags.before_program :]}
    return dict(flags.settings), programs_own, dict(flags.variables), flags.is_accelerate, flags.is_training


def _check_is_settled(flags: Flags, command: Command) -> None:
    place = command.place
    is_bare = _name(command).startswith("--")
    if command.is_function:
        raise place.refusal(
            f"the function {_name(command)} is given training flags, and its arguments are not followed"
        )
    if is_bare and command.earlier:
        raise ValueError(
            f"line {place.line}: a shell would run {_name(command)} as a command. End the line before it with \\."
        )
    if flags.nested:
        raise place.refusal(
            f"settings may be inside the one argument {shortened(flags.nested, 80)!r}, which is not read"
        )
    if flags.doubt:
        raise values.doubt_about(flags.doubt, flags.doubted_setting or "the recipe")
    if flags.launcher_doubt and (flags.is_accelerate or not flags.program):
        raise values.doubt_about(flags.launcher_doubt, "the recipe")
    if flags.other_script and not flags.program:
        raise place.refusal(f"what `{shortened(flags.other_script, 80)}` runs is not read")


def _trainers_variables(flags: Flags, command: Command) -> dict[str, str]:
    """The variables of TE and Accelerate that the command's program gets."""
    environment = {}
    for name, text in command.environment.items():
        if not TRAINERS_VARIABLE.fullmatch(name):
            continue
        for piece in text:
            if isinstance(piece, Unknown | Choice):
                raise values.doubt_about(piece, name)
        if flags.may_drop_variables:
            raise command.place.refusal(f"this command may or may not hand {name} on to its program")
        environment[name] = str(values.known(text))
    return {name: value for name, value in (environment | dict(flags.variables)).items() if value}


def _check_no_exported_switch(command: Command, ignore: Collection[str]) -> None:
    """FP8 is not off while the program inherits a variable such as `USE_FP8=1`."""
    for name, text in command.environment.items():
        is_a_frameworks = name.startswith(("NVTE_", "ACCELERATE_"))
        if is_a_frameworks or name.lower() in ignore or not fp8_names.is_switch(name.lower()):
            continue
        for value in values.leaves(text):
            if isinstance(value, str):
                fp8_names.check_is_no_switch(name.lower(), config.literal(value))
