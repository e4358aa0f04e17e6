"""Looking inside a step. These functions read what `value_and_grad(..., statistics=True)` returns."""

from jax_te.diagnostics.reports import plot, scalars, table, trouble

__all__ = ["plot", "scalars", "table", "trouble"]
