"""A small Llama in Equinox. The modules take one sequence, and vmap makes the batch."""

import math

import equinox as eqx
import inputs
import jax
import jax.numpy as jnp

LAYERS = inputs.LLAMA["num_hidden_layers"]
HEADS = inputs.LLAMA["num_attention_heads"]
KV_HEADS = inputs.LLAMA["num_key_value_heads"]
HEAD_DIM = inputs.LLAMA["head_dim"]
EPSILON = inputs.LLAMA["rms_norm_eps"]
THETA = inputs.LLAMA["rope_parameters"]["rope_theta"]


def rotary_tables(length, dtype):
    # The original makes its angles in float32 whatever the model's dtype.
    exponents = jnp.arange(0, HEAD_DIM, 2, dtype=jnp.float32) / HEAD_DIM
    frequencies = 1.0 / THETA**exponents
    positions = jnp.arange(length, dtype=jnp.float32)
    angles = jnp.outer(positions, frequencies)
    angles = jnp.concatenate([angles, angles], axis=-1)
    return jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)


def rotate(x, cos, sin):
    first, second = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([-second, first], axis=-1)
    return x * cos + turned * sin


def split_heads(x):
    return x.reshape(x.shape[0], -1, HEAD_DIM).swapaxes(0, 1)


class RMSNorm(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        # The original normalises in float32 and casts back before the weight.
        y = x.astype(jnp.float32)
        mean_square = jnp.mean(y**2, axis=-1, keepdims=True)
        y = y * jax.lax.rsqrt(mean_square + EPSILON)
        return self.weight * y.astype(x.dtype)


class Attention(eqx.Module):
    q_proj: jax.Array
    k_proj: jax.Array
    v_proj: jax.Array
    o_proj: jax.Array

    def __call__(self, x, cos, sin):
        length = x.shape[0]
        q = split_heads(x @ self.q_proj.T)
        k = split_heads(x @ self.k_proj.T)
        v = split_heads(x @ self.v_proj.T)
        q = rotate(q, cos, sin)
        k = rotate(k, cos, sin)
        k = jnp.repeat(k, HEADS // KV_HEADS, axis=0)
        v = jnp.repeat(v, HEADS // KV_HEADS, axis=0)
        scores = jnp.einsum("hqd,hkd->hqk", q, k) / math.sqrt(HEAD_DIM)
        causal = jnp.arange(length)[:, None] >= jnp.arange(length)
        scores = jnp.where(causal, scores, jnp.finfo(scores.dtype).min)
        weights = jax.nn.softmax(scores, axis=-1)
        context = jnp.einsum("hqk,hkd->qhd", weights, v)
        return context.reshape(length, -1) @ self.o_proj.T


class MLP(eqx.Module):
    gate_proj: jax.Array
    up_proj: jax.Array
    down_proj: jax.Array

    def __call__(self, x):
        gate = x @ self.gate_proj.T
        up = x @ self.up_proj.T
        hidden = jax.nn.silu(gate) * up
        return hidden @ self.down_proj.T


class Layer(eqx.Module):
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: MLP

    def __call__(self, x, cos, sin):
        normed = self.attention_norm(x)
        x = x + self.attention(normed, cos, sin)
        normed = self.mlp_norm(x)
        return x + self.mlp(normed)


class Llama(eqx.Module):
    embedding: jax.Array
    layers: list[Layer]
    final_norm: RMSNorm
    lm_head: jax.Array

    def __call__(self, ids):
        x = self.embedding[ids]
        cos, sin = rotary_tables(ids.shape[0], x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        x = self.final_norm(x)
        return x @ self.lm_head.T


def load():
    state = inputs.llama_weights()

    def weight(name):
        return jnp.asarray(state[f"{name}.weight"])

    def layer(name):
        return Layer(
            attention_norm=RMSNorm(weight(f"{name}.input_layernorm")),
            attention=Attention(
                q_proj=weight(f"{name}.self_attn.q_proj"),
                k_proj=weight(f"{name}.self_attn.k_proj"),
                v_proj=weight(f"{name}.self_attn.v_proj"),
                o_proj=weight(f"{name}.self_attn.o_proj"),
            ),
            mlp_norm=RMSNorm(weight(f"{name}.post_attention_layernorm")),
            mlp=MLP(
                gate_proj=weight(f"{name}.mlp.gate_proj"),
                up_proj=weight(f"{name}.mlp.up_proj"),
                down_proj=weight(f"{name}.mlp.down_proj"),
            ),
        )

    return Llama(
        embedding=weight("model.embed_tokens"),
        layers=[layer(f"model.layers.{index}") for index in range(LAYERS)],
        final_norm=RMSNorm(weight("model.norm")),
        lm_head=weight("lm_head"),
    )


def predict(model, ids):
    return jax.vmap(model)(ids)


def forward():
    return predict, (load(), jnp.asarray(inputs.llama_tokens()))
