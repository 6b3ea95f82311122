"""The language-model trainer. loop.py calls Engine.step in engine.py, which is the place to start."""
