"""The Mosaic GPU versions of the kernels. Importing one loads Pallas, so they are imported only when they are used.

Their entry points are jitted, so that layers of one shape share one trace and one compilation.
"""
