"""What the originals and the ports share, in NumPy so that neither needs the other's framework."""

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET = "microsoft/resnet-50"

# The cosine similarity that MiniLM's loss asks of the two sentences.
SIMILARITY = 0.5

LLAMA = {
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 224,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "rope_theta": 500000.0,  # Where transformers 4 looks for it.
    "tie_word_embeddings": False,
}


def sentences():
    """Token ids and attention mask of two sentences, the second padded."""
    ids = np.array(
        [
            # The old lighthouse keeper climbed the stairs every night to light the lamp.
            [101, 1996, 2214, 10171, 10684, 6589, 1996, 5108, 2296, 2305, 2000, 2422, 1996, 10437, 1012, 102],
            # A cat sleeps on the warm windowsill.
            [101, 1037, 4937, 25126, 2006, 1996, 4010, 3645, 8591, 1012, 102, 0, 0, 0, 0, 0],
        ]
    )
    return ids, (ids != 0).astype(np.int64)


def prompt():
    # The old lighthouse keeper climbed the stairs every night to light the lamp for ships.
    ids = [464, 1468, 46371, 28356, 19952, 262, 16046, 790, 1755, 284, 1657, 262, 20450, 329, 7937, 13]
    return np.array([ids])


def image():
    """One image in NCHW, on the scale of normalised pixels."""
    return np.random.default_rng(0).standard_normal((1, 3, 96, 96)).astype(np.float32)


def label():
    return np.array([281])


def llama_tokens():
    return np.random.default_rng(1).integers(LLAMA["vocab_size"], size=(2, 12))


def llama_weights():
    """A seeded checkpoint with the names and layouts of transformers."""
    rng = np.random.default_rng(2)
    vocab, width, inner = LLAMA["vocab_size"], LLAMA["hidden_size"], LLAMA["intermediate_size"]
    q_width = LLAMA["num_attention_heads"] * LLAMA["head_dim"]
    kv_width = LLAMA["num_key_value_heads"] * LLAMA["head_dim"]

    def linear(fan_out, fan_in):
        return rng.normal(0.0, fan_in**-0.5, (fan_out, fan_in))

    def norm():
        # Not all ones, which would hide a norm weight that is lost or misplaced.
        return rng.uniform(0.5, 1.5, width)

    weights = {"model.embed_tokens.weight": rng.normal(0.0, 0.02, (vocab, width))}
    for index in range(LLAMA["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": linear(q_width, width),
            "self_attn.k_proj": linear(kv_width, width),
            "self_attn.v_proj": linear(kv_width, width),
            "self_attn.o_proj": linear(width, q_width),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": linear(inner, width),
            "mlp.up_proj": linear(inner, width),
            "mlp.down_proj": linear(width, inner),
        }
        weights |= {f"model.layers.{index}.{name}.weight": value for name, value in layer.items()}
    weights["model.norm.weight"] = norm()
    weights["lm_head.weight"] = linear(vocab, width)
    return {name: value.astype(np.float32) for name, value in weights.items()}
