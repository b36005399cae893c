"""Writes data/transformers_logits.npz and data/transformers_generation.json.

It needs PyTorch, which the tests do not.
"""

import json
import pathlib
import tempfile

import numpy as np
import torch
import transformers

from tiny_models import (
    CONFIGS,
    GENERATION_PROMPTS,
    GENERATIONS,
    RESTARTED,
    SAMPLED,
    SAMPLED_SETTINGS,
    TOKENS,
    save_generating_model,
    save_model,
)

DATA = pathlib.Path(__file__).parent / "data"

found = {}
for name in CONFIGS:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            save_model(pathlib.Path(folder), name),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        missing = [key for key in loading["missing_keys"] if "vision" not in key]
        assert not [key for key in missing if "multi_modal" not in key], missing
        assert not loading["unexpected_keys"], loading["unexpected_keys"]
        prompt = torch.tensor([TOKENS[:9]])
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": -1}
        mask = torch.ones_like(prompt)
        found[f"{name} tokens"] = model.generate(prompt, attention_mask=mask, **options)[0, 9:]
        found[name] = model(torch.tensor([TOKENS])).logits[0, -4:]
np.savez_compressed(DATA / "transformers_logits.npz", **found)


def generated(ids, *checkpoint, **options):
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            save_generating_model(pathlib.Path(folder), *checkpoint),
            dtype=torch.float32,
            attn_implementation="eager",
        )
        prompt = torch.tensor([ids])
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def greedy(ids, *checkpoint):
    return generated(ids, *checkpoint, max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()


cases = {
    name: [greedy(ids, *checkpoint) for ids in GENERATION_PROMPTS]
    for name, checkpoint in GENERATIONS.items()
}
cases["restarted"] = greedy(TOKENS[:9], RESTARTED, {}, "phi3")
options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
(scores,) = generated(TOKENS, SAMPLED_SETTINGS, max_new_tokens=1, **options, **SAMPLED).scores
cases["shares"] = [round(share, 4) for share in scores[0].softmax(0).tolist()]
lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in cases.items())
(DATA / "transformers_generation.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
