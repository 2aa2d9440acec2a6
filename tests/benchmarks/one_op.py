"""The yardstick for start-up: what one would write to compare one op without opdiff."""

import jax
import numpy as np
import torch

x = np.linspace(-3, 3, 4099, dtype=np.float32)
print(np.abs(np.asarray(jax.jit(jax.lax.exp)(x)) - torch.exp(torch.from_numpy(x)).numpy()).max())
