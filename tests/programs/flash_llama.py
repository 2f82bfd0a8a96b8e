"""A Llama that asks Transformers for flash-attn, on a GPU. It names nothing of fmhagen."""

import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

VOCABULARY, STEPS, NEW_TOKENS = 256, 50, 24


def llama(attention, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to("cuda", dtype)


def first_call_seconds():
    q = torch.randn(2, 128, 4, 64, device="cuda", dtype=torch.bfloat16)
    q.sum().item()  # CUDA's own start-up
    start = time.perf_counter()
    from flash_attn import flash_attn_func

    flash_attn_func(q, q, q, causal=True).sum().item()
    return time.perf_counter() - start


def padded_batch(generator, length):
    """Each row repeats a few tokens of its own, so only attention can lower the loss."""
    alphabets = torch.randint(1, VOCABULARY, (16, 4), generator=generator)
    ids = alphabets.gather(1, torch.randint(4, (16, length), generator=generator))
    mask = torch.arange(length) < torch.randint(length // 2, length, (16, 1), generator=generator)
    return ids.cuda(), mask.long().cuda()


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator, losses = torch.Generator().manual_seed(0), []
    for _ in range(STEPS):
        ids, mask = padded_batch(generator, 256)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def generation_error(attention):
    """The largest error of the logits, against the model in fp32 on the same tokens."""
    ids, mask = (x.flip(1) for x in padded_batch(torch.Generator().manual_seed(1), 40))
    result = llama(attention).generate(
        ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS - 1), value=1)
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    exact = llama("sdpa", torch.float32)(result.sequences[:, :-1], mask, positions).logits
    return (torch.stack(result.logits, dim=1) - exact[:, -NEW_TOKENS:]).abs().max().item()


def main():
    print(f"first call: {first_call_seconds():.3f} s")
    expected, allowed = train(llama("sdpa", torch.float32)), 2 * generation_error("sdpa")
    assert expected[-1] < 0.8 * expected[0]
    for attention in "flash_attention_2", "flash_attention_3":
        gap = ((train(llama(attention, torch.float32)) - expected).abs() / expected).max()
        error = generation_error(attention)
        print(f"{attention}: losses within {gap:.3%}, logits' error {error:.3g} of {allowed:.3g}")
        assert gap < 0.01 and error <= allowed
        print(attention, "passed")


if __name__ == "__main__":
    main()
