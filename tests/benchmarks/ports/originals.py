"""The PyTorch originals: unchanged transformers models in eval mode. Each function gives `(fn, args)`."""

import inputs
import torch
import torch.nn.functional as F
from transformers import (
    BertModel,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetForImageClassification,
)


def _tensors(*arrays):
    return tuple(torch.from_numpy(array) for array in arrays)


def _backward(model, loss):
    """The loss, and by name the gradient of every parameter that it uses."""
    model.zero_grad()
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss.detach(), gradients


def _embed(model, ids, mask):
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    weights = mask.unsqueeze(-1).to(hidden.dtype)
    pooled = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
    return F.normalize(pooled, dim=1), hidden


def minilm():
    model = BertModel.from_pretrained(inputs.MINILM).eval()

    @torch.no_grad()
    def fn(ids, mask):
        return _embed(model, ids, mask)

    return fn, _tensors(*inputs.sentences())


def minilm_gradient():
    model = BertModel.from_pretrained(inputs.MINILM).eval()

    def fn(ids, mask):
        embedding, _ = _embed(model, ids, mask)
        similarity = (embedding[0] * embedding[1]).sum()
        return _backward(model, (similarity - inputs.SIMILARITY) ** 2)

    return fn, _tensors(*inputs.sentences())


def distilgpt2():
    model = GPT2LMHeadModel.from_pretrained(inputs.DISTILGPT2).eval()

    @torch.no_grad()
    def fn(ids):
        return model(input_ids=ids).logits

    return fn, _tensors(inputs.prompt())


def distilgpt2_gradient():
    model = GPT2LMHeadModel.from_pretrained(inputs.DISTILGPT2).eval()

    def fn(ids):
        logits = model(input_ids=ids).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        return _backward(model, loss)

    return fn, _tensors(inputs.prompt())


def resnet():
    model = ResNetForImageClassification.from_pretrained(inputs.RESNET).eval()

    @torch.no_grad()
    def fn(image):
        return model(pixel_values=image).logits

    return fn, _tensors(inputs.image())


def resnet_gradient():
    model = ResNetForImageClassification.from_pretrained(inputs.RESNET).eval()

    def fn(image, label):
        logits = model(pixel_values=image).logits
        return _backward(model, F.cross_entropy(logits, label))

    return fn, _tensors(inputs.image(), inputs.label())


def llama():
    model = LlamaForCausalLM(LlamaConfig(**inputs.LLAMA)).eval()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in inputs.llama_weights().items()})

    @torch.no_grad()
    def fn(ids):
        return model(input_ids=ids).logits

    return fn, _tensors(inputs.llama_tokens())
