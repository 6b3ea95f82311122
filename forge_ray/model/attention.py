"""Causal attention by the fastest kernel."""

from forge_ray.models.attention import Documents, attend

__all__ = ["Documents", "attend"]
