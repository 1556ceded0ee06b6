"""A transformers model on greta's ops, where a prompt gets the same answer alone and in a batch.

python examples/torch_model.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import greta.interop.torch

PROMPTS = ["The sky is blue because", "A GPU is quick at matrix products, as it has"]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    where = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(where)
    greta.interop.torch.switch(model)

    def answers(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(where)
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    together = answers(PROMPTS)
    print(*map(repr, together), sep="\n")
    print("the same alone:", together == [answers([prompt])[0] for prompt in PROMPTS])


if __name__ == "__main__":
    main(*sys.argv[1:])
