"""Real mixed precision: `flow` decides each op's type, and `rewrite` carries that out."""

from mixedprec.passes.autocast.transform import Mode, Request, autocast

__all__ = ["Mode", "Request", "autocast"]
