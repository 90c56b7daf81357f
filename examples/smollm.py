"""Ask SmolLM2, a small Llama, a question: JAX_PLATFORMS=hlow python examples/smollm.py "Why is the sky blue?"."""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORAGE = {"f32": np.float32, "bf16": jnp.bfloat16, "int8": np.int8}
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def folder_of(model):
    """Given a model's name on the Hugging Face hub, or its folder."""
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))


def stored(weight, dtype):
    """A matrix as its rows and a scale for each. A vector stays in f32."""
    weight = weight.astype(np.float32)
    if weight.ndim == 1:
        return weight
    if dtype != np.int8:
        return weight.astype(dtype), np.ones(len(weight), np.float32)
    scales = np.abs(weight).max(axis=1, initial=1e-30) / 127
    return np.rint(weight / scales[:, None]).astype(dtype), scales


def dense(matrix, x):
    rows, scales = matrix
    return x @ rows.astype(x.dtype).T * scales


def rms_norm(gain, x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5) * gain


def rotated(x, angles):
    """Rotary position embedding, of [token, ..., feature]."""
    angles = jnp.expand_dims(angles, range(1, x.ndim - 1))
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attend(weight, x, cache, positions, angles):
    """Grouped-query attention: several heads of queries share each head of keys and values."""
    groups, length, width = cache[0].shape
    query, key, value = (dense(weight(f"self_attn.{part}_proj"), x) for part in "qkv")
    query = rotated(query.reshape(len(x), groups, -1, width), angles)
    new = rotated(key.reshape(len(x), groups, width), angles), value.reshape(len(x), groups, width)
    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(old, part.swapaxes(0, 1), positions[0], axis=1)
        for old, part in zip(cache, new)
    )
    scores = jnp.einsum("qghd,gkd->ghqk", query, keys) / width**0.5
    shares = jax.nn.softmax(jnp.where(jnp.arange(length) <= positions[:, None], scores, -jnp.inf))
    mixed = jnp.einsum("ghqk,gkd->qghd", shares, values).reshape(len(x), -1)
    return dense(weight("self_attn.o_proj"), mixed), (keys, values)


@partial(jax.jit, static_argnames="theta", donate_argnames="caches")
def likeliest_token(weights, caches, tokens, start, theta):
    """Read tokens whose first is at position `start`."""
    embedding, half = weights["model.embed_tokens.weight"], caches[0][0].shape[-1] // 2
    x = embedding[0][tokens].astype(jnp.float32) * embedding[1][tokens, None]
    positions, updated = start + jnp.arange(len(tokens)), []
    angles = positions[:, None] * theta ** (-np.arange(half, dtype=np.float32) / half)
    for i, cache in enumerate(caches):

        def weight(name, i=i):
            return weights[f"model.layers.{i}.{name}.weight"]

        mixed, cache = attend(weight, rms_norm(weight("input_layernorm"), x), cache, positions, angles)
        x += mixed
        y = rms_norm(weight("post_attention_layernorm"), x)
        gate, up = dense(weight("mlp.gate_proj"), y), dense(weight("mlp.up_proj"), y)
        x += dense(weight("mlp.down_proj"), jax.nn.silu(gate) * up)
        updated.append(cache)
    return jnp.argmax(dense(embedding, rms_norm(weights["model.norm.weight"], x[-1])), keepdims=True), updated


def generate(weights, config, prompt, count):
    shape = config["num_key_value_heads"], len(prompt) + count, config["hidden_size"] // config["num_attention_heads"]
    caches = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["num_hidden_layers"])]
    tokens, start = np.array(prompt, np.int32), 0
    for _ in range(count):
        chosen, caches = likeliest_token(weights, caches, tokens, start, config["rope_theta"])
        tokens, start = chosen, start + len(tokens)
        yield chosen.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What does a compiler do?")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--weights", choices=STORAGE, default="bf16", help="how they are stored. Sums are in f32")
    parser.add_argument("--tokens", type=int, default=100, help="at most")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    folder = folder_of(args.model)
    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    weights = {name: stored(x, STORAGE[args.weights]) for name, x in load_file(folder / "model.safetensors").items()}
    weights, answer, times = jax.device_put(weights), [], []
    for token in generate(weights, config, tokenizer.encode(CHAT.format(args.question)).ids, args.tokens):
        answer.append(token)
        times.append(time.perf_counter())
        if token == config["eos_token_id"]:
            break
    print(tokenizer.decode(answer))
    if len(times) > 2:  # the first two steps compile
        rate = (len(times) - 2) / (times[-1] - times[1])
        print(f"{rate:.1f} tokens a second on {jax.devices()[0].device_kind}", file=sys.stderr)


if __name__ == "__main__":
    main()
