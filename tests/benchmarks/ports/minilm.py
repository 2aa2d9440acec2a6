"""all-MiniLM-L6-v2 in plain JAX: separate q, k and v, kernels as (in, out), a Python loop over layers."""

import math

import inputs
import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

LAYERS = 6
HEADS = 12
HEAD_DIM = 32


def load():
    state = load_file(hf_hub_download(inputs.MINILM, "model.safetensors"))

    def linear(name):
        # PyTorch keeps a linear layer's weight as (out, in).
        return {"kernel": state[f"{name}.weight"].T, "bias": state[f"{name}.bias"]}

    def norm(name):
        return {"scale": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}

    def layer(name):
        return {
            "query": linear(f"{name}.attention.self.query"),
            "key": linear(f"{name}.attention.self.key"),
            "value": linear(f"{name}.attention.self.value"),
            "attention_out": linear(f"{name}.attention.output.dense"),
            "attention_norm": norm(f"{name}.attention.output.LayerNorm"),
            "mlp_in": linear(f"{name}.intermediate.dense"),
            "mlp_out": linear(f"{name}.output.dense"),
            "mlp_norm": norm(f"{name}.output.LayerNorm"),
        }

    params = {
        "words": state["embeddings.word_embeddings.weight"],
        "positions": state["embeddings.position_embeddings.weight"],
        "token_types": state["embeddings.token_type_embeddings.weight"],
        "embedding_norm": norm("embeddings.LayerNorm"),
        "layers": [layer(f"encoder.layer.{index}") for index in range(LAYERS)],
    }
    return jax.tree.map(jnp.asarray, params)


def dense(p, x):
    return x @ p["kernel"] + p["bias"]


def layer_norm(p, x):
    mean = jnp.mean(x, axis=-1, keepdims=True)
    variance = jnp.var(x, axis=-1, keepdims=True)
    normed = (x - mean) / jnp.sqrt(variance + 1e-12)
    return normed * p["scale"] + p["bias"]


def embed(params, ids):
    length = ids.shape[1]
    words = params["words"][ids]
    positions = params["positions"][jnp.arange(length)]
    token_types = params["token_types"][jnp.zeros_like(ids)]
    x = words + positions + token_types
    return layer_norm(params["embedding_norm"], x)


def split_heads(x):
    batch, length, _ = x.shape
    return x.reshape(batch, length, HEADS, HEAD_DIM).transpose(0, 2, 1, 3)


def attention(p, x, mask):
    q = split_heads(dense(p["query"], x))
    k = split_heads(dense(p["key"], x))
    v = split_heads(dense(p["value"], x))
    scores = q @ k.swapaxes(-1, -2)
    scores = scores / math.sqrt(HEAD_DIM)
    scores = jnp.where(mask[:, None, None, :] > 0, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores, axis=-1)
    context = weights @ v
    context = context.transpose(0, 2, 1, 3).reshape(x.shape)
    return dense(p["attention_out"], context)


def encoder_layer(p, x, mask):
    attended = attention(p, x, mask)
    attended = attended + x
    attended = layer_norm(p["attention_norm"], attended)
    y = dense(p["mlp_in"], attended)
    y = jax.nn.gelu(y, approximate=False)
    y = dense(p["mlp_out"], y)
    y = y + attended
    return layer_norm(p["mlp_norm"], y)


def pool(hidden, mask):
    weights = mask[:, :, None].astype(hidden.dtype)
    total = jnp.sum(hidden * weights, axis=1)
    count = jnp.maximum(jnp.sum(weights, axis=1), 1e-9)
    pooled = total / count
    norm = jnp.linalg.norm(pooled, axis=-1, keepdims=True)
    return pooled / jnp.maximum(norm, 1e-12)


def encode(params, ids, mask):
    hidden = embed(params, ids)
    for p in params["layers"]:
        hidden = encoder_layer(p, hidden, mask)
    return pool(hidden, mask), hidden


def loss(params, ids, mask):
    embedding, _ = encode(params, ids, mask)
    similarity = jnp.dot(embedding[0], embedding[1])
    return (similarity - inputs.SIMILARITY) ** 2


def forward():
    ids, mask = inputs.sentences()
    return encode, (load(), jnp.asarray(ids), jnp.asarray(mask))


def gradient():
    _, args = forward()
    return jax.value_and_grad(loss), args
