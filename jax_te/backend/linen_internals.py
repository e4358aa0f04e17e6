"""What Flax Linen does not export: its filters of collections, such as `mutable=`, and its layers' promotion."""

from flax.core.scope import CollectionFilter, in_filter, union_filters
from flax.linen.dtypes import promote_dtype as default_promotion
from flax.linen.module import InterceptorContext

__all__ = ["CollectionFilter", "InterceptorContext", "default_promotion", "in_filter", "union_filters"]
