"""Open, decode and write model files, patches and manifests.

Nothing here runs a model, and nothing here imports another finecut package.
"""

__all__ = ["architectures", "errors", "layout", "opening"]
