"""Your own model in your own TorchTrainer, watched by forge-ray. The marked lines are all it takes."""

from pathlib import Path

import forge_ray  # watching

STEPS, BATCH, LENGTH, WIDTH = 100, 16, 64, 128


def train(hub) -> None:
    import ray.train.torch
    import torch
    from torch import nn

    layers = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 256)
    model = ray.train.torch.prepare_model(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    text = torch.tensor(list(Path(torch.__file__).read_bytes()), device=ray.train.torch.get_device())
    windows = text.unfold(0, LENGTH + 1, 1)
    flops = 6 * (WIDTH * WIDTH + WIDTH * 256)

    with forge_ray.MetricsTracker(hub, flops_per_token=flops, dtype=torch.float32) as tracker:  # watching
        for step in range(1, STEPS + 1):
            rows = windows[torch.randint(len(windows), (BATCH,))]
            loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker.step(step, tokens=BATCH * LENGTH, loss=loss)  # watching


if __name__ == "__main__":
    with forge_ray.watch("own-loop", steps=STEPS) as hub:  # watching
        import ray.train.torch

        scaling = ray.train.ScalingConfig(num_workers=2, use_gpu="GPU" in ray.cluster_resources())
        ray.train.torch.TorchTrainer(lambda: train(hub), scaling_config=scaling).fit()
