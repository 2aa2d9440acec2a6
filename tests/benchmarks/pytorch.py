"""PyTorch models: GPT-2 against other forms of itself, probes, and a large decoder.

It needs transformers, and 14 GB of memory. Each measurement has a process of its own.
"""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil
import torch
import transformers

import opdiff
from tests.benchmarks.measure import Line, gigabytes
from tests.benchmarks.published import cached_and_whole, program


def seconds_of(fn, *args):
    start = time.perf_counter()
    fn(*args)
    return time.perf_counter() - start


def plain_seconds(*programs):
    with torch.no_grad():
        return sum(statistics.median(seconds_of(fn, *args) for _ in range(3)) for fn, args in programs)


def explained(subject, baseline=None):
    """The seconds, and the bytes beyond those that the process held before."""
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    table = opdiff.explain(subject[0], *subject[1], baseline=baseline)
    assert not table, table.to_pylist()
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - before


def warm_up():
    """The first call imports opdiff's engine and JAX."""
    sine = torch.sin, (torch.arange(4.0),)
    explained(sine, sine)


def against_plain(work, seconds, plain, most):
    return Line(work, f"{seconds:.1f} s against the plain runs' {plain:.2f} s", seconds / plain, at_most=most)


def attention():
    pair = program("gpt2", "sdpa", tokens=128), program("gpt2", "eager", tokens=128)
    plain, (seconds, size) = plain_seconds(*pair), explained(*pair)
    work, weights = "GPT-2 at 128 tokens, SDPA against eager", 4 * 124_439_808
    figures = f"{gigabytes(size)} beyond the two models, against {gigabytes(weights)} of weights"
    return [
        against_plain(work, seconds, plain, 15),
        Line(f"{work}, memory", figures, size / weights, at_most=3),
    ]


def decoding():
    pair = cached_and_whole(32)
    plain, (short, _) = plain_seconds(*pair), explained(*pair)
    yield against_plain("GPT-2, 32 tokens from its cache against a whole pass", short, plain, 30)
    long, size = explained(*cached_and_whole(320))
    figures = f"{long:.0f} s and {gigabytes(size)}, against {short:.1f} s for 32"
    yield Line("GPT-2, 320 tokens from its cache", figures, long / short, at_most=15)


def probes():
    """A new model has norms of ones and biases of zeros, which are probed. With noise on them, none is."""

    def fresh(noise, attention):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=4, vocab_size=1000, attn_implementation=attention)
        net = transformers.GPT2Model(config).eval()
        for one in net.parameters():
            one.data += noise * torch.randn_like(one)
        return lambda ids: net(ids).last_hidden_state, (torch.arange(32)[None],)

    without, probed = (
        min(explained(fresh(noise, "sdpa"), fresh(noise, "eager"))[0] for _ in range(2))
        for noise in (0.01, 0)
    )
    figures = f"{probed:.1f} s against {without:.1f} s without"
    return [Line("a new GPT-2 of 4 layers, with probes", figures, probed / without, at_most=2)]


def large_decoder():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=28,
        num_attention_heads=24,
        num_key_value_heads=8,
    )
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    seconds, size = explained((lambda ids: net(ids).logits, (torch.arange(100, 116)[None],)))
    count = net.num_parameters()
    work = f"a Llama of {count / 1e9:.1f} billion bfloat16 parameters, check, memory"
    figures = f"{gigabytes(size)} beyond {gigabytes(2 * count)} of weights, in {seconds:.0f} s"
    return [Line(work, figures, size / (2 * count))]


def _listed(measurement):
    warm_up()
    return list(measurement())


def lines():
    for measurement in (attention, decoding, probes, large_decoder):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield from process.submit(_listed, measurement).result()
