"""Importing large libraries quickly."""

import subprocess
import sys

import pytest


def test_frozen_objects_are_not_reported_as_leaks_at_exit():
    pytest.importorskip("triton", reason="this torch has no Triton")
    code = "from forge_ray.imports import without_collecting\nwith without_collecting(): import triton"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""
