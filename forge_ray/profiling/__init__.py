"""Traces, timers and memory readings."""
