"""Mistakes that people make in ports, to be planted one at a time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slip:
    """Replacing `old`, which occurs once in the file `port`.py and within one line, by `new` plants it.

    The changed line is the one to name. A slip in the loading code leaves every line of the computation
    right, so there `weight` holds a piece of the pytree path of the first wrong weight, to name instead.
    """

    name: str
    kind: str
    port: str
    old: str
    new: str
    weight: str = ""


SLIPS = [
    Slip("minilm_tanh_gelu", "gelu", "minilm", "jax.nn.gelu(y, approximate=False)", "jax.nn.gelu(y)"),
    Slip("minilm_flax_epsilon", "epsilon", "minilm", "variance + 1e-12", "variance + 1e-6"),
    Slip(
        "minilm_unbiased_variance",
        "bessel",
        "minilm",
        "jnp.var(x, axis=-1, keepdims=True)",
        "jnp.var(x, axis=-1, keepdims=True, ddof=1)",
    ),
    Slip("minilm_scale_by_width", "scale", "minilm", "math.sqrt(HEAD_DIM)", "math.sqrt(x.shape[-1])"),
    Slip(
        "minilm_mask_on_queries", "mask", "minilm", "mask[:, None, None, :] > 0", "mask[:, None, :, None] > 0"
    ),
    Slip(
        "minilm_pooling_counts_padding",
        "mask",
        "minilm",
        "jnp.sum(hidden * weights, axis=1)",
        "jnp.sum(hidden, axis=1)",
    ),
    Slip(
        "minilm_heads_without_transpose",
        "reshape",
        "minilm",
        "x.reshape(batch, length, HEADS, HEAD_DIM).transpose(0, 2, 1, 3)",
        "x.reshape(batch, HEADS, length, HEAD_DIM)",
    ),
    Slip("minilm_residual_from_layer_input", "residual", "minilm", "y = y + attended", "y = y + x"),
    Slip(
        "minilm_no_token_types", "omission", "minilm", "words + positions + token_types", "words + positions"
    ),
    Slip("minilm_roberta_positions", "position", "minilm", "jnp.arange(length)", "jnp.arange(2, length + 2)"),
    Slip(
        "minilm_normalised_over_batch",
        "axis",
        "minilm",
        "jnp.linalg.norm(pooled, axis=-1, keepdims=True)",
        "jnp.linalg.norm(pooled, axis=0, keepdims=True)",
    ),
    Slip(
        "minilm_softmax_in_bfloat16",
        "cast",
        "minilm",
        "jax.nn.softmax(scores, axis=-1)",
        "jax.nn.softmax(scores.astype(jnp.bfloat16), axis=-1).astype(v.dtype)",
    ),
    Slip(
        "minilm_square_kernel_not_transposed",
        "weight",
        "minilm",
        'linear(f"{name}.attention.output.dense")',
        'jax.tree.map(jnp.transpose, linear(f"{name}.attention.output.dense"))',
        weight="attention_out",
    ),
    Slip(
        "minilm_norm_from_wrong_key",
        "weight",
        "minilm",
        'norm(f"{name}.output.LayerNorm")',
        'norm(f"{name}.attention.output.LayerNorm")',
        weight="mlp_norm",
    ),
    Slip("distilgpt2_exact_gelu", "gelu", "distilgpt2", "approximate=True", "approximate=False"),
    Slip(
        "distilgpt2_epsilon_outside_root",
        "epsilon",
        "distilgpt2",
        "centred * jax.lax.rsqrt(variance + 1e-5)",
        "centred / (jnp.sqrt(variance) + 1e-5)",
    ),
    Slip("distilgpt2_no_attention_scale", "scale", "distilgpt2", "q, k) * HEAD_DIM**-0.5", "q, k)"),
    Slip(
        "distilgpt2_mask_sees_next_token",
        "mask",
        "distilgpt2",
        "jnp.ones((length, length), dtype=bool))",
        "jnp.ones((length, length), dtype=bool), k=1)",
    ),
    Slip(
        "distilgpt2_key_before_query", "order", "distilgpt2", "q, k, v = jnp.unstack", "k, q, v = jnp.unstack"
    ),
    Slip(
        "distilgpt2_qkv_interleaved_by_head",
        "reshape",
        "distilgpt2",
        "qkv.reshape(batch, length, 3, HEADS, HEAD_DIM)",
        "qkv.reshape(batch, length, HEADS, 3, HEAD_DIM).swapaxes(2, 3)",
    ),
    Slip(
        "distilgpt2_heads_merged_without_transpose",
        "reshape",
        "distilgpt2",
        "bhqk,bkhd->bqhd",
        "bhqk,bkhd->bhqd",
    ),
    Slip(
        "distilgpt2_softmax_over_queries",
        "axis",
        "distilgpt2",
        "jax.nn.softmax(scores, axis=-1)",
        "jax.nn.softmax(scores, axis=-2)",
    ),
    Slip(
        "distilgpt2_residual_from_normed",
        "residual",
        "distilgpt2",
        "x = x + attention(p, normed)",
        "x = normed + attention(p, normed)",
    ),
    Slip(
        "distilgpt2_no_mlp_bias",
        "omission",
        "distilgpt2",
        'x @ p["down_kernel"] + p["down_bias"]',
        'x @ p["down_kernel"]',
    ),
    Slip(
        "distilgpt2_positions_from_one",
        "position",
        "distilgpt2",
        "jnp.arange(ids.shape[1])",
        "jnp.arange(1, ids.shape[1] + 1)",
    ),
    Slip(
        "distilgpt2_head_in_bfloat16",
        "cast",
        "distilgpt2",
        'x @ params["wte"].T',
        '(x.astype(jnp.bfloat16) @ params["wte"].T.astype(jnp.bfloat16)).astype(x.dtype)',
    ),
    Slip(
        "distilgpt2_conv1d_transposed",
        "weight",
        "distilgpt2",
        'stack("attn.c_proj.weight")',
        'stack("attn.c_proj.weight").swapaxes(1, 2)',
        weight="out_kernel",
    ),
    Slip(
        "distilgpt2_final_scale_left_at_ones",
        "weight",
        "distilgpt2",
        'state["transformer.ln_f.weight"]',
        "np.ones(768, np.float32)",
        weight="final_scale",
    ),
    Slip(
        "resnet_same_padding_in_stem",
        "padding",
        "resnet",
        "strides=2, padding=3",
        'strides=2, padding="SAME"',
    ),
    Slip(
        "resnet_same_padding_at_stride",
        "padding",
        "resnet",
        "strides=self.stride, padding=1",
        'strides=self.stride, padding="SAME"',
    ),
    Slip("resnet_same_padding_in_pool", "pooling", "resnet", "padding=((1, 1), (1, 1))", 'padding="SAME"'),
    Slip("resnet_average_pool_in_stem", "pooling", "resnet", "nn.max_pool(", "nn.avg_pool("),
    Slip(
        "resnet_global_max_pool", "pooling", "resnet", "jnp.mean(x, axis=(1, 2))", "jnp.max(x, axis=(1, 2))"
    ),
    Slip(
        "resnet_keras_epsilon",
        "epsilon",
        "resnet",
        'BatchNorm(name="stem_norm")',
        'BatchNorm(epsilon=1e-3, name="stem_norm")',
    ),
    Slip("resnet_relu_before_sum", "residual", "resnet", "nn.relu(x + y)", "x + nn.relu(y)"),
    Slip("resnet_relu6_in_stem", "activation", "resnet", "x = nn.relu(x)", "x = nn.relu6(x)"),
    Slip(
        "resnet_relu_after_last_norm",
        "activation",
        "resnet",
        'BatchNorm(name="norm3")(y)',
        'nn.relu(BatchNorm(name="norm3")(y))',
    ),
    Slip(
        "resnet_no_head_bias",
        "omission",
        "resnet",
        'nn.Dense(1000, name="head")',
        'nn.Dense(1000, use_bias=False, name="head")',
    ),
    Slip(
        "resnet_conv_in_bfloat16",
        "cast",
        "resnet",
        'name="conv1")(x)',
        'dtype=jnp.bfloat16, name="conv1")(x)',
    ),
    Slip(
        "resnet_height_and_width_swapped",
        "weight",
        "resnet",
        ".transpose(2, 3, 1, 0)",
        ".transpose(3, 2, 1, 0)",
        weight="stem_conv",
    ),
    Slip(
        "resnet_kernel_flipped",
        "weight",
        "resnet",
        'kernel(f"{source}.layer.{n - 1}")',
        '{"kernel": kernel(f"{source}.layer.{n - 1}")["kernel"][::-1, ::-1]}',
        weight="conv2",
    ),
    Slip(
        "resnet_statistics_left_at_start",
        "weight",
        "resnet",
        'moments(f"{source}.shortcut")',
        '{"mean": jnp.zeros(4 * WIDTHS[stage]), "var": jnp.ones(4 * WIDTHS[stage])}',
        weight="skip_norm",
    ),
    Slip(
        "llama_default_rotary_base", "rotary", "llama", "1.0 / THETA**exponents", "1.0 / 10000.0**exponents"
    ),
    Slip(
        "llama_interleaved_angles",
        "rotary",
        "llama",
        "jnp.concatenate([angles, angles], axis=-1)",
        "jnp.repeat(angles, 2, axis=-1)",
    ),
    Slip(
        "llama_interleaved_pairs", "rotary", "llama", "jnp.split(x, 2, axis=-1)", "x[..., ::2], x[..., 1::2]"
    ),
    Slip("llama_rotation_reversed", "rotary", "llama", "[-second, first]", "[second, -first]"),
    Slip(
        "llama_groups_tiled",
        "order",
        "llama",
        "jnp.repeat(k, HEADS // KV_HEADS, axis=0)",
        "jnp.tile(k, (HEADS // KV_HEADS, 1, 1))",
    ),
    Slip("llama_gate_and_up_swapped", "order", "llama", "jax.nn.silu(gate) * up", "jax.nn.silu(up) * gate"),
    Slip("llama_gelu_gate", "activation", "llama", "jax.nn.silu(gate)", "jax.nn.gelu(gate)"),
    Slip("llama_default_epsilon", "epsilon", "llama", "mean_square + EPSILON", "mean_square + 1e-6"),
    Slip(
        "llama_norm_in_bfloat16", "cast", "llama", "y = x.astype(jnp.float32)", "y = x.astype(jnp.bfloat16)"
    ),
    Slip(
        "llama_head_tied",
        "weight",
        "llama",
        'weight("lm_head")',
        'weight("model.embed_tokens")',
        weight="lm_head",
    ),
]
