"""The commands that a bash script may run, worked out without running anything.

`parser` turns tree-sitter's tree into the statements of `syntax`, and `evaluation` follows those. Assignments, arrays,
defaults and tests of known values are evaluated exactly. Anything else leaves an `Unknown` or a `Choice` in the values
that it may change, so that a script is refused only if one of those reaches an FP8 setting.
"""
