"""Model FLOPs utilisation."""


def compute_mfu(tokens_per_sec: float, flops_per_token: float, peak_tflops: float) -> float:
    """A fraction. The rate and the peak cover the same devices: one, or the sum over all."""
    return tokens_per_sec * flops_per_token / (peak_tflops * 1e12)
