"""Write api.md from the docstrings of the public names. Run it after changing one; a test checks that you did."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "jax_te": "te",
    "jax_te.diagnostics": "te.diagnostics",
    "jax_te.nnx": "tenn",
    "jax_te.nnx.ops": "tenn.ops",
    "jax_te.linen": "tel",
    "torch_shim": "torch_shim",
}


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("jax_te", "torch_shim"))


def definition(value):
    """Signatures come from the source, which is the same under every release of Python and JAX."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def parameters(function):
    arguments = function.args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)\b(, /)?(, )?", "", ast.unparse(arguments))


def members(cls):
    """The class's own and inherited statements, by name."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for node in definition(base).body:
            if isinstance(node, ast.FunctionDef | ast.AnnAssign):
                found[node.name if isinstance(node, ast.FunctionDef) else node.target.id] = node
    return found


def signature(value):
    if not inspect.isclass(value):
        return parameters(definition(value))
    found = members(value)
    if "__init__" in found:
        return parameters(found["__init__"])
    fields = (
        [field for field in dataclasses.fields(value) if field.name in found] if dataclasses.is_dataclass(value) else []
    )
    texts = [f.name if f.default is dataclasses.MISSING else f"{f.name}={default(f.default)}" for f in fields]
    return ", ".join(["*"] * any(field.kw_only for field in fields) + texts)


def default(value):
    return repr(value) if isinstance(value, str) else str(value)


def markdown(docstring):
    """Sections such as "Args:" become lists."""
    lines, in_section = [], False
    for line in docstring.splitlines():
        if re.fullmatch(r"(Args|Attributes|Returns|Raises):", line):
            in_section, line = True, f"{line}\n"
        elif not line.startswith(" "):
            in_section = False
        elif in_section and (entry := re.fullmatch(r"  ([\w*][\w*, ]*): (.*)", line)):
            line = f"- `{entry[1]}`: {entry[2]}"
        elif in_section:
            line = f"  {line.strip()}"
        lines.append(line)
    return "\n".join(lines)


def entry(name, value):
    if inspect.isclass(value) and "_twin" in vars(value):  # a Linen layer, which is made from an NNX one
        return [f"### `{name}`", value.__doc__.splitlines()[0]]
    if not (docstring := ast.get_docstring(node := definition(value))):
        raise ValueError(f"{name} is public, so it needs a docstring.")
    call = textwrap.fill(f"{name}({signature(value)})", 116, subsequent_indent="    ", break_long_words=False)
    has_call = not call.endswith("()") or inspect.isfunction(value)
    parts = [f"### `{name}`", *[f"```\n{call}\n```"] * has_call, markdown(docstring)]
    for method in node.body if inspect.isclass(value) else ():
        is_public = isinstance(method, ast.FunctionDef) and re.match(r"[a-z]|__call__", method.name)
        if is_public and (docstring := ast.get_docstring(method)):
            is_property = any(ast.unparse(decorator) == "property" for decorator in method.decorator_list)
            parts.append(
                f"**`.{method.name}{'' if is_property else f'({parameters(method)})'}`** {markdown(docstring)}"
            )
    return parts


def render():
    parts, seen = ["# API reference", "[make_api.py](make_api.py) writes this page from the docstrings."], {}
    for path, alias in MODULES.items():
        module = importlib.import_module(path)
        parts += [f"## `{path}`", module.__doc__]
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(value := getattr(module, name)):
                first = seen.setdefault(value, name := f"{alias}.{name}")
                parts += entry(name, value) if first == name else [f"### `{name}`", f"The same as `{first}`."]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
