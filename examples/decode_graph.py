"""A Llama decode step from greta's public ops: captured once, and replayed for every token.

    python examples/decode_graph.py [MODEL] [DEVICE]

MODEL is a Llama in one safetensors file and without RoPE scaling, such as SmolLM2.
The graph feeds its own sampled token and next position back in, so the host only launches it.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import greta

PAGES, PAGE_SIZE = 16, 16


class Decoder:
    def __init__(self, folder: Path, dev: greta.Device) -> None:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        self.layers, self.eps = config["num_hidden_layers"], config["rms_norm_eps"]
        self.base = config.get("rope_parameters", config)["rope_theta"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        arrays = load_file(folder / "model.safetensors")
        for i in range(self.layers):  # One matmul gives Q, K and V, as in greta.LLM.
            at = f"model.layers.{i}.self_attn."
            arrays[at + "qkv"] = np.concatenate([arrays.pop(f"{at}{x}_proj.weight") for x in "qkv"])
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): greta.Weight(array, dev)
            if array.ndim == 2
            else dev.tensor(array, "float32")
            for name, array in arrays.items()
        }
        self.cache = greta.KVCache(
            dev,
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            pages=PAGES,
            page_size=PAGE_SIZE,
            dtype=arrays["model.embed_tokens.weight"].dtype,
        )
        self.page_table = dev.tensor([range(PAGES)], "int32")

    def next_token(self, ids: greta.Tensor, positions: greta.Tensor, phase: str) -> greta.Tensor:
        """The likeliest token after ids [1, tokens]."""
        w, tokens = self.weights, ids.shape[1]
        lengths = greta.add(positions[:, -1], 1)
        x = greta.embedding(ids, w["embed_tokens"])
        for i in range(self.layers):
            at = f"layers.{i}."
            qkv = greta.linear(
                x,
                w[at + "self_attn.qkv"],
                norm=w[at + "input_layernorm"],
                eps=self.eps,
                phase=phase,
            )
            heads = qkv.reshape(1, tokens, -1, self.head_dim).transpose(1, 2)
            q, kv = heads[:, : self.heads], heads[:, self.heads :]
            k, v = kv[:, : self.kv_heads], kv[:, self.kv_heads :]
            q = greta.rope_cache(q, k, v, positions, self.cache, i, self.page_table, base=self.base)
            mixed = greta.paged_attention(q, self.cache, i, self.page_table, lengths, phase=phase)
            mixed = mixed.transpose(1, 2).reshape(1, tokens, -1)
            x = greta.linear(mixed, w[at + "self_attn.o_proj"], residual=x, phase=phase)
            mlp = (w[f"{at}mlp.{name}_proj"] for name in ("gate", "up", "down"))
            x = greta.gated_mlp(
                x,
                *mlp,
                norm=w[at + "post_attention_layernorm"],
                eps=self.eps,
                residual=x,
                phase=phase,
            )
        head = w.get("lm_head", w["embed_tokens"])
        return greta.sample(
            greta.linear(x[:, -1], head, norm=w["norm"], eps=self.eps, phase=phase), temperature=0
        )


def generate(folder: Path, dev: greta.Device, prompt: list[int], replays: int) -> list[int]:
    decoder = Decoder(folder, dev)
    positions = dev.tensor([range(len(prompt))], "int32")
    token = decoder.next_token(dev.tensor([prompt], "int32"), positions, "prefill")
    generated = [token.numpy().item()]

    position = dev.tensor([[len(prompt)]], "int32")
    stream = dev.stream()
    with stream.capture() as graph:
        greta.copy(token, decoder.next_token(token.reshape(1, 1), position, "decode"))
        greta.add(position, 1, out=position)
    for _ in range(replays):
        graph.launch(stream)
        generated.append(token.numpy().item())
    return generated


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", device: str = "auto") -> None:
    llm = greta.LLM(model, device)
    files = ["config.json", "model.safetensors"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    prompt = llm.tokenize("The three primary colours are")
    ours = generate(folder, llm.device, prompt, replays=32)
    (theirs,) = llm.generate([prompt], max_tokens=33, ignore_eos=True)
    np.testing.assert_array_equal(ours, theirs.token_ids)
    print(f"32 replays match greta.LLM:{theirs.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
