"""The framework-free side of the operation-based API: the fuser, dropout, collectives and batch norm."""
