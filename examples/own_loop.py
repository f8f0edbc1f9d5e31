"""A hand-written loop. The same file runs alone and on many ranks, and resumes on any number of them.

python examples/own_loop.py
torchrun --nproc-per-node 2 examples/own_loop.py
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw


def main(run_dir="runs/own_loop", steps=60):
    with mw.setup_distributed() as runtime:
        torch.manual_seed(0)
        points = torch.randn(1000, 3)
        dataset = TensorDataset(points, points.sin().sum(1, keepdim=True))
        blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3)]
        model = runtime.wrap_model(nn.Sequential(nn.Linear(3, 32), *blocks, nn.Linear(32, 1)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        saved = runtime.load_checkpoint(run_dir, model, optimizer)
        start = saved["step"] if saved else 0
        sampler = runtime.sampler(dataset, global_batch_size=48, steps=steps, start=start)

        for step, (inputs, targets) in enumerate(DataLoader(dataset, batch_sampler=sampler), start + 1):
            loss = F.mse_loss(model(inputs).float(), targets.to(runtime.device))
            loss.backward()
            norm = runtime.clip_grad_norm(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == steps:
                mean = runtime.all_reduce(loss.item(), "mean")
                runtime.save_checkpoint(run_dir, step, model, optimizer, keep=2)
                if runtime.is_main_process:
                    print(f"step {step}  loss {mean:.6f}  gradient norm {norm:.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:2], *map(int, sys.argv[2:]))
