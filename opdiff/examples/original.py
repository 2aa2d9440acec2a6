"""A feed-forward block in PyTorch. `port.py` has it in JAX."""

from typing import Any

import torch
from torch import nn

from opdiff.examples.weights import batch, checkpoint


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x: Any) -> Any:
        h = self.norm(x)
        h = nn.functional.gelu(self.up(h))
        return x + self.down(h)


def make() -> tuple[Any, ...]:
    block = Block().eval()
    block.load_state_dict({name: torch.from_numpy(value) for name, value in checkpoint().items()})
    return block, (torch.from_numpy(batch()),)
