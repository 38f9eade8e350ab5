"""`audit verify`: check that a model is its original plus exactly the declared edits."""

lazy from finecut.audit.verify.verification import Verification, verify

__all__ = ["Verification", "verify"]
