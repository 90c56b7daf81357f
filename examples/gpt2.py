"""Continue a prompt with GPT-2, using a key-value cache: JAX_PLATFORMS=hlow python examples/gpt2.py "Once upon a"."""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.progress import track
from safetensors.numpy import load_file
from tokenizers import Tokenizer

FILES = "config.json", "tokenizer.json", "model.safetensors"


def download(model):
    """The paths of a model's files, given its name on the Hugging Face hub or its folder."""
    if Path(model).is_dir():
        return [str(Path(model, name)) for name in FILES]
    return [hf_hub_download(model, name) for name in FILES]


def load_weights(path):
    weights = {name.removeprefix("transformer."): value for name, value in load_file(path).items()}
    return {name: jnp.asarray(value) for name, value in weights.items() if not name.endswith(".attn.bias")}


def norm(weights, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attend(qkv, cache, start):
    """Add the new tokens' keys and values to one layer's cache, and let each token look at all up to itself."""
    heads, length, width = cache[0].shape
    query, *new = qkv.reshape(len(qkv), 3, heads, width).transpose(1, 2, 0, 3)
    keys, values = (jax.lax.dynamic_update_slice_in_dim(old, part, start, axis=1) for old, part in zip(cache, new))
    scores = jnp.einsum("hqd,hkd->hqk", query, keys) / width**0.5
    is_visible = jnp.arange(length) <= start + jnp.arange(len(qkv))[:, None]
    mixed = jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf)), values)
    return mixed.reshape(len(qkv), -1), (keys, values)


@partial(jax.jit, donate_argnames="caches")
def next_token(weights, caches, tokens, start, temperature, key):
    """Read tokens whose first is at position `start`, and choose the one that follows them."""
    x = weights["wte.weight"][tokens] + jax.lax.dynamic_slice_in_dim(weights["wpe.weight"], start, len(tokens))
    updated = []
    for i, cache in enumerate(caches):
        mixed, cache = attend(dense(weights, f"h.{i}.attn.c_attn", norm(weights, f"h.{i}.ln_1", x)), cache, start)
        x += dense(weights, f"h.{i}.attn.c_proj", mixed)
        hidden = jax.nn.gelu(dense(weights, f"h.{i}.mlp.c_fc", norm(weights, f"h.{i}.ln_2", x)))
        x += dense(weights, f"h.{i}.mlp.c_proj", hidden)
        updated.append(cache)
    logits = weights["wte.weight"] @ norm(weights, "ln_f", x[-1])
    noise = jax.random.gumbel(jax.random.fold_in(key, start), logits.shape)
    return jnp.argmax(logits + temperature * noise, keepdims=True), updated


def generate(weights, config, prompt, count, temperature, seed):
    shape = config["n_head"], len(prompt) + count, config["n_embd"] // config["n_head"]
    caches = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["n_layer"])]
    tokens, start, key = np.array(prompt, np.int32), 0, jax.random.key(seed)
    for _ in range(count):
        chosen, caches = next_token(weights, caches, tokens, start, temperature, key)
        tokens, start = chosen, start + len(tokens)
        yield chosen.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about writing a compiler is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    config_path, tokenizer_path, weights_path = download(args.model)
    config, tokenizer = json.loads(Path(config_path).read_text()), Tokenizer.from_file(tokenizer_path).compile()
    prompt = tokenizer.encode(args.prompt).ids or [config["bos_token_id"]]
    if not 0 < args.tokens <= (room := config["n_positions"] - len(prompt)):
        parser.error(f"after this prompt, the model has room for 1 to {room} tokens")

    console, tokens, times = Console(stderr=True), [], []
    stream = generate(load_weights(weights_path), config, prompt, args.tokens, args.temperature, args.seed)
    for token in track(stream, "Generating", total=args.tokens, console=console, transient=True):
        tokens.append(token)
        times.append(time.perf_counter())
    print(tokenizer.decode(prompt + tokens))
    if len(times) > 2:  # the first two steps compile
        rate = (len(times) - 2) / (times[-1] - times[1])
        console.print(f"{rate:.1f} tokens a second on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
