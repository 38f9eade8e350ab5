"""Where each weight is stored, in any container and architecture.

It maps a weight's role and layer to a slice of a tensor, and reads it in one canonical order.
"""

lazy from finecut.formats.layout.mapping import Layout, Weight, layout_of

__all__ = ["Layout", "Weight", "layout_of"]
