"""The options that `forge-ray train` and job files share."""

HELP = {
    "dry_run": "Show the settings and a plan with its time and cost; start nothing.",
    "trust_code": "Run the model code that is stored in a run.",
    "gpu": "The GPU to plan for, such as H100 or A100-40GB.",
    "gpus_per_node": "The GPUs on each node of the plan.",
    "gbit": "The plan's network between nodes, in Gbit/s.",
    "price": "What one GPU costs for an hour.",
    "mfu": "The share of the GPU's peak that the plan assumes, such as 0.4.",
}
HARDWARE_TYPES = {"gpu": str, "gpus_per_node": int, "gbit": float, "price": float, "mfu": float}
