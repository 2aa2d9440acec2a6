"""distilgpt2 in plain JAX: a scan over stacked layers, with q, k and v from one product."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

LAYERS = 6
HEADS = 12
HEAD_DIM = 64


def load():
    state = load_file(hf_hub_download(inputs.DISTILGPT2, "model.safetensors"))

    def stack(name):
        return np.stack([state[f"transformer.h.{index}.{name}"] for index in range(LAYERS)])

    # GPT-2's Conv1D already keeps its weight as (in, out), so nothing is transposed.
    blocks = {
        "ln1_scale": stack("ln_1.weight"),
        "ln1_bias": stack("ln_1.bias"),
        "qkv_kernel": stack("attn.c_attn.weight"),
        "qkv_bias": stack("attn.c_attn.bias"),
        "out_kernel": stack("attn.c_proj.weight"),
        "out_bias": stack("attn.c_proj.bias"),
        "ln2_scale": stack("ln_2.weight"),
        "ln2_bias": stack("ln_2.bias"),
        "up_kernel": stack("mlp.c_fc.weight"),
        "up_bias": stack("mlp.c_fc.bias"),
        "down_kernel": stack("mlp.c_proj.weight"),
        "down_bias": stack("mlp.c_proj.bias"),
    }
    params = {
        "wte": state["transformer.wte.weight"],
        "wpe": state["transformer.wpe.weight"],
        "blocks": blocks,
        "final_scale": state["transformer.ln_f.weight"],
        "final_bias": state["transformer.ln_f.bias"],
    }
    return jax.tree.map(jnp.asarray, params)


def layer_norm(x, scale, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(centred).mean(axis=-1, keepdims=True)
    normed = centred * jax.lax.rsqrt(variance + 1e-5)
    return normed * scale + bias


def attention(p, x):
    batch, length, width = x.shape
    qkv = x @ p["qkv_kernel"] + p["qkv_bias"]
    qkv = qkv.reshape(batch, length, 3, HEADS, HEAD_DIM)
    q, k, v = jnp.unstack(qkv, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * HEAD_DIM**-0.5
    causal = jnp.tril(jnp.ones((length, length), dtype=bool))
    scores = jnp.where(causal, scores, -jnp.inf)
    weights = jax.nn.softmax(scores, axis=-1)
    context = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    context = context.reshape(batch, length, width)
    return context @ p["out_kernel"] + p["out_bias"]


def mlp(p, x):
    x = x @ p["up_kernel"] + p["up_bias"]
    x = jax.nn.gelu(x, approximate=True)
    return x @ p["down_kernel"] + p["down_bias"]


def block(x, p):
    normed = layer_norm(x, p["ln1_scale"], p["ln1_bias"])
    x = x + attention(p, normed)
    normed = layer_norm(x, p["ln2_scale"], p["ln2_bias"])
    x = x + mlp(p, normed)
    return x, None


def predict(params, ids):
    positions = jnp.arange(ids.shape[1])
    x = params["wte"][ids] + params["wpe"][positions]
    x, _ = jax.lax.scan(block, x, params["blocks"])
    x = layer_norm(x, params["final_scale"], params["final_bias"])
    # The head is tied to the token embeddings.
    return x @ params["wte"].T


def loss(params, ids):
    logits = predict(params, ids)
    log_probs = jax.nn.log_softmax(logits[:, :-1], axis=-1)
    picked = jnp.take_along_axis(log_probs, ids[:, 1:, None], axis=-1)
    return -picked.mean()


def forward():
    return predict, (load(), jnp.asarray(inputs.prompt()))


def gradient():
    _, args = forward()
    return jax.value_and_grad(loss), args
