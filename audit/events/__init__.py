"""`audit events`: check generated outputs against the model and their recorded rule events."""

lazy from finecut.audit.events.comparison import EventsAudit, audit_events

__all__ = ["EventsAudit", "audit_events"]
