"""MTP heads with random weights, for the small models of Qwen3.5's kin."""

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.support import models

_NAMES = {
    "mtp_block.": "layers.0.",
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
}


@torch.no_grad()
def make(reference):
    """Always the same one, as transformers has it."""
    torch.manual_seed(1)
    config, model = reference.config, reference.model
    attention = config.layer_types.index("full_attention")
    head = MtpLayer(config, type(model.layers[attention]), type(model.norm), attention)
    for values in head.parameters():
        values.normal_(0, config.initializer_range)
    return head.eval()


def add(folder, reference):
    """Writes it into the folder's file, under Qwen's names."""
    head, tensors = make(reference), load_file(folder / "model.safetensors")
    for name, values in head.state_dict().items():
        own = next(name.replace(old, new, 1) for old, new in _NAMES.items() if name.startswith(old))
        tensors[f"mtp.{own}"] = values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return head


@torch.no_grad()
def guesses(reference, head, ids, count):
    """The likeliest tokens after `ids`, each with its log probability. The head reads the model's
    states, and then its own."""
    model, tokens, found = reference.model, ids[1:], []
    states = model(torch.tensor([ids[:-1]])).last_hidden_state
    by_axis = hasattr(model.rotary_emb, "mrope_section")  # Qwen3.5 has positions for images too.
    for _ in range(count):
        positions = torch.arange(len(tokens))[None]
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        embedded = model.embed_tokens(torch.tensor([tokens]))
        turns = model.rotary_emb(embedded, positions.expand(3, 1, -1) if by_axis else positions)
        last = head(embedded, states, turns, mask, None, None)[:, -1:]
        scores = models.log_softmax(reference.lm_head(last)[0, 0].numpy())
        found.append((int(scores.argmax()), scores.max()))
        tokens, states = [*tokens, found[-1][0]], torch.cat([states, last], 1)
    return found
