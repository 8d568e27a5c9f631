"""Trains a tiny MeanFlow model, which draws a wave from noise in one step, beside the same model with dense attention.

The model learns the average velocity u(z, r, t) between two times. Its target holds u's own derivative along the flow,
so each step takes a jvp through attention, here with a window and a learned bias. It needs tqdm:
`pip install '.[examples]'`.
"""

import argparse
import copy
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange

import flexattn

LENGTH, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 64
REACH = 8  # a token sees so many on each side

#: (query, key, value, bias) -> output
Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return flexattn.flex_attention(
        q, k, v, flexattn.mods.relative_bias(bias), mask_mod=lambda b, h, q, kv: (q - kv).abs() <= REACH
    )


def dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    places = torch.arange(LENGTH, device=q.device)
    distance = places - places[:, None]
    scores = q @ k.mT * q.shape[3] ** -0.5 + bias[:, distance.clamp(-REACH, REACH) + REACH]
    return scores.masked_fill(distance.abs() > REACH, -torch.inf).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv, self.from_heads = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.bias = nn.Parameter(torch.randn(HEADS, 2 * REACH + 1))

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.from_heads(attend(q, k, v, self.bias).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Velocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.read_out = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, z: Tensor, r: Tensor, t: Tensor, attend: Attend) -> Tensor:
        """`z` is (batch, length), and the times are (batch, 1)."""
        x = self.embed(torch.stack(torch.broadcast_tensors(z, t, t - r), 2))
        for layer in self.layers:
            x = layer(x, attend)
        return self.read_out(x).squeeze(2)


def waves(count: int, device: str) -> Tensor:
    return (torch.arange(LENGTH, device=device) * 0.5 + 2 * torch.pi * torch.rand(count, 1, device=device)).sin()


def loss_of(model: Velocity, attend: Attend, x: Tensor) -> Tensor:
    noise = torch.randn_like(x)
    r, t = torch.randn(2, len(x), 1, device=x.device).sub(0.4).sigmoid().sort(0).values
    r = torch.where(torch.rand_like(t) < 0.5, t, r)  # these teach the velocity itself
    z, velocity = torch.lerp(x, noise, t), noise - x
    along_flow = (velocity, torch.zeros_like(r), torch.ones_like(t))
    u, du_dt = torch.func.jvp(lambda *point: model(*point, attend), (z, r, t), along_flow)[:2]
    return (u - (velocity - (t - r) * du_dt).detach()).square().mean()


def train(model: Velocity, attend: Attend, steps: int, device: str) -> list[float]:
    """Each call draws the same batches."""
    torch.manual_seed(1)
    optimiser, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps, desc=attend.__name__, disable=None):
        optimiser.zero_grad()
        (loss := loss_of(model, attend, waves(BATCH, device))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def distance_from_a_wave(samples: Tensor) -> float:
    """The RMS distance of each from the nearest of many waves, on average."""
    return torch.cdist(samples, waves(1000, str(samples.device))).amin(1).mean().item() / LENGTH**0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps, device = parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Velocity().to(device)
    runs = [train(copy.deepcopy(model), dense, steps, device), train(model, fused, steps, device)]
    print("Steps     dense  flexattn")
    for first in range(0, steps, span := max(1, steps // 10)):
        print(f"{first + 1:5}", *(f"{statistics.mean(losses[first : first + span]):9.4f}" for losses in runs))
    noise, zero = torch.randn(256, LENGTH, device=device), torch.zeros(256, 1, device=device)
    with torch.no_grad():
        samples = noise - model(noise, zero, zero + 1, fused)
    before, after = map(distance_from_a_wave, (noise, samples))
    print(f"Distance from a wave: {before:.2f} as noise, and {after:.2f} one step later")


if __name__ == "__main__":
    main()
