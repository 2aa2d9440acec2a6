"""Five models of transformers with their published weights, each alone and against other forms of itself.

python -m tests.benchmarks.published [MODEL ...]
"""

import sys
import time

import torch
import transformers

import opdiff

NAMES = {
    "gpt2": ("openai-community/gpt2", transformers.GPT2LMHeadModel),
    "bert": ("google-bert/bert-base-uncased", transformers.BertModel),
    "t5": ("google-t5/t5-small", transformers.T5ForConditionalGeneration),
    "vit": ("google/vit-base-patch16-224", transformers.ViTForImageClassification),
    "whisper": ("openai/whisper-tiny", transformers.WhisperForConditionalGeneration),
}


def inputs_of(model, tokens, dtype):
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 20000, (1, tokens), generator=seeded)
    if model == "vit":
        return {"pixel_values": torch.randn(1, 3, 224, 224, generator=seeded).to(dtype)}
    if model == "whisper":
        features = torch.randn(1, 80, 3000, generator=seeded) / 2
        return {"input_features": features.to(dtype), "decoder_input_ids": ids}
    if model == "bert":  # The second row is padded.
        lengths = torch.tensor([[tokens], [tokens // 2]])
        return {"input_ids": ids.repeat(2, 1), "attention_mask": (torch.arange(tokens) < lengths).long()}
    return {"input_ids": ids, **({"decoder_input_ids": ids[:, :8]} if model == "t5" else {})}


def program(model, attention="sdpa", dtype=torch.float32, tokens=16):
    name, kind = NAMES[model]
    # T5 has only eager attention.
    net = kind.from_pretrained(name, attn_implementation="eager" if model == "t5" else attention, dtype=dtype)
    return lambda inputs: net(**inputs), (inputs_of(model, tokens, dtype),)


def training_step():
    net = transformers.T5ForConditionalGeneration.from_pretrained(NAMES["t5"][0]).train()
    optimiser, inputs = torch.optim.AdamW(net.parameters(), lr=1e-4), inputs_of("t5", 16, torch.float32)

    def step(ids, labels):
        optimiser.zero_grad()
        loss = net(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        return loss.item()

    return step, (inputs["input_ids"], inputs["decoder_input_ids"].clone())


def gpt2():
    return NAMES["gpt2"][1].from_pretrained(NAMES["gpt2"][0])


def cached_and_whole(tokens):
    net, ids = gpt2(), inputs_of("gpt2", tokens, None)["input_ids"]

    def cached(ids):
        cache, logits = None, []
        for token in ids.split(1, 1):
            step = net(token, past_key_values=cache, use_cache=True)
            cache, logits = step.past_key_values, [*logits, step.logits]
        return torch.cat(logits, 1)

    return (cached, (ids,)), (lambda ids: net(ids).logits, (ids,))


def padded_and_rows():
    net, ids = gpt2(), inputs_of("gpt2", 24, None)["input_ids"].view(3, 8)
    mask = (torch.arange(8) >= torch.tensor([[0], [3], [5]])).long()

    def padded(ids, mask):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return net(ids, attention_mask=mask, position_ids=positions).logits[:, -1]

    def by_rows(ids, mask):
        return torch.cat(
            [net(row[real == 1][None]).logits[:, -1] for row, real in zip(ids, mask, strict=True)]
        )

    return (padded, (ids, mask)), (by_rows, (ids, mask))


def report(title, subject, baseline=None, bits=False):
    start = time.perf_counter()
    table = opdiff.explain(subject[0], *subject[1], baseline=baseline, bits=bits)
    print(f"{title}: {len(table)} findings in {time.perf_counter() - start:.0f} s")
    for row in table.to_pylist():
        print(
            "   ", row["verdict"], row["op_name"], row["source"], row["module"], row["summary"], row["share"]
        )
    print("   ", table.schema.metadata[b"notes"].decode().splitlines()[-1], flush=True)


def main(models):
    for model in models:
        if model == "training":
            report("a training step of t5", training_step())
            continue
        if model == "serving":
            report("gpt2, its cache against a whole pass", *cached_and_whole(8))
            report("gpt2, the bits of the same", *cached_and_whole(8), bits=True)
            report("gpt2, a padded batch against its rows", *padded_and_rows())
            continue
        report(f"{model} alone", program(model))
        report(f"{model}, SDPA against eager", program(model), program(model, "eager"))
        report(f"{model}, bfloat16 against float32", program(model, dtype=torch.bfloat16), program(model))


if __name__ == "__main__":
    main(sys.argv[1:] or [*NAMES, "training", "serving"])
