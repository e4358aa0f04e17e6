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
RECEIVED = {  # types that users get from calls, and need not import
    "jax_te.capture.callables": ["CapturedFunction"],
    "jax_te.capture.programs": ["CacheInfo"],
    "jax_te.conversion.coverage": ["Coverage", "WeightInfo"],
    "jax_te.conversion.function": ["ConvertedFunction"],
    "jax_te.diagnostics.explanation": ["Explanation", "ProductInfo", "KernelInfo", "CollectiveInfo"],
    "jax_te.fuser.plan": ["Plan"],
    "jax_te.quantization.tensor": ["QuantizedTensor"],
}


def exported(path):
    module = importlib.import_module(path)
    values = {f"{MODULES[path]}.{name}": getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def received():
    return {name: getattr(importlib.import_module(path), name) for path, names in RECEIVED.items() for name in names}


def is_generated(value):
    """A Linen layer, which is made from an NNX one and has no source of its own."""
    return inspect.isclass(value) and "_twin" in vars(value)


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
    return ", ".join(["*", *texts] if any(field.kw_only for field in fields) else texts)


def default(value):
    return repr(value) if isinstance(value, str) else str(value)


def markdown(docstring):
    """An example becomes a block of code, and sections such as "Args:" become lists."""

    def section(match):
        heading, body = match[1], textwrap.dedent(match[2]).strip()
        if heading == "Example":
            body = f"```pycon\n{body}\n```"
        elif heading != "Returns":
            body = re.sub(r"^([\w*][\w*, .]*): ", r"- `\1`: ", body, flags=re.MULTILINE)
        return f"{heading}:\n\n{body}"

    return re.sub(r"^(Args|Attributes|Returns|Raises|Example):((?:\n+ .*)+)", section, docstring, flags=re.MULTILINE)


def entry(name, value, with_call=True):
    if is_generated(value):
        return [f"### `{name}`", markdown(inspect.getdoc(value))]
    if not (docstring := ast.get_docstring(node := definition(value))):
        raise ValueError(f"{name} is public, so it needs a docstring.")
    call = textwrap.fill(f"{name}({signature(value)})", 116, subsequent_indent="    ", break_long_words=False)
    parts = [f"### `{name}`", markdown(docstring)]
    if with_call and (not call.endswith("()") or inspect.isfunction(value)):
        parts.insert(1, f"```\n{call}\n```")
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
    for path in MODULES:
        parts += [f"## `{path}`", importlib.import_module(path).__doc__]
        for name, value in exported(path).items():
            first = seen.setdefault(value, name)
            parts += entry(name, value) if first == name else [f"### `{name}`", f"The same as `{first}`."]
    parts += ["## Types that you receive", "Calls return these. You need not import or construct them."]
    for name, value in received().items():
        parts += entry(name, value, with_call=False)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
