"""A toy model whose logits depend on its last token, decoded plainly and by trees."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from tests.support.tree_step import common

step, Sampling = common("step"), common("sampling").Sampling
PenaltyLedger = common("penalties").PenaltyLedger

VOCAB, EOS, DEPTH = 6, 5, 3
MODEL = 1.5 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(3))


@dataclass
class Request:
    """What the ledger reads of SGLang's `Req`."""

    req_pool_idx: int | None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    stop_token_ids: set = field(default_factory=set)
    eos_token_ids: set | None = None
    bias: torch.Tensor = field(default_factory=lambda: torch.zeros(VOCAB))
    output_ids: list = field(default_factory=list)
    done: bool = False
    tokenizer = SimpleNamespace(eos_token_id=EOS, additional_stop_token_ids=None)

    @property
    def sampling_params(self):
        return self

    @property
    def kv(self):
        return self

    def finished(self):
        return self.done


def plain_logits(request, output):
    """One token's logits in plain decoding, with SGLang's order of penalties and bias."""
    logits = MODEL[output[-1] if output else 0].clone()
    for token in set(output):
        value = logits[token] - request.frequency_penalty * output.count(token)
        value -= request.presence_penalty
        scale = request.repetition_penalty
        logits[token] = value * scale if value < 0 else value / scale
    if len(output) < request.min_new_tokens:
        logits[[EOS, *request.stop_token_ids]] = -torch.inf
    return logits + request.bias


def prefill(ledger, requests):
    ledger.admit(requests)
    for request in requests:
        request.output_ids.append(int(plain_logits(request, request.output_ids).argmax()))


def tree_step(ledger, requests, budget, sampling=None):
    """One step with a drafter that knows nothing. Returns the acceptance and its logits."""
    roots = torch.tensor([request.output_ids[-1] for request in requests])
    tree = step.tree_from_logits(torch.randn(len(requests), DEPTH, VOCAB), roots, budget)
    logits = MODEL[tree.token_ids.flatten()]
    penalties = ledger.rows(torch.tensor([request.req_pool_idx for request in requests]))
    bias = torch.stack([request.bias for request in requests])
    accepted = step.accept_tree(tree, logits, sampling, penalties, bias)
    emitted = zip(requests, accepted.tokens.tolist(), accepted.lengths.tolist(), strict=True)
    for request, tokens, length in emitted:
        request.output_ids += tokens[:length]
    return accepted, logits
