"""Checks of speculation that several kinds of model and grammar share."""

from msgspec.structs import replace

from ltserve.package.reader import Package
from ltserve.spec.request import Sampling, allows
from ltserve.spec.step import CONFIDENCE_LEVELS, DraftRequest, SampleRequest
from ltserve.worker.draft_model import DraftModel
from ltserve.worker.graphs import Graphs
from tests.checkpoints import random_ids


def masks_along(guide, draft):
    """A guide's masks before and after each draft token, for as long as it allows them."""
    tokens = iter(draft)

    def propose(mask):
        token = next(tokens, None)
        return token if token is not None and allows(mask, token) else None

    return guide.allowed(propose)


def check_drafts_its_own_tokens(package, server):
    """As its own draft, a model must propose exactly what it is served to say, through every use of the cache."""
    opened = Package.open(package)
    model = DraftModel(opened, Graphs(opened), opened.manifest.vocab_size)
    styles = [
        {"temperature": 0},
        {"temperature": 0.8, "seed": 3},
        {"temperature": 0.3, "seed": 4, "presence_penalty": 1},
    ]
    texts = []
    for i, style in enumerate(styles * 2):
        prompt = random_ids(3 + 60 * i, i)
        reply = server.complete(prompt, max_tokens=30, ignore_eos=True, return_token_ids=True, **style)
        texts.append((prompt + reply["choices"][0]["token_ids"], len(prompt), Sampling(**style)))

    def request(i, generated):
        tokens, prompt, sampling = texts[i]
        context = tokens[: prompt + generated]
        sample = SampleRequest(sampling, history=context * sampling.reads_history, prompt_length=prompt)
        return DraftRequest(i, 0, context, sample, 3 + i % 3, [1.0] * CONFIDENCE_LEVELS, 0)

    # Drafts are accepted in part and whole, sequences are skipped, and six share four contexts.
    for generated, batch in (1, [0, 1, 2]), (2, [0, 1, 2, 3]), (8, [3, 1]), (9, [4, 5, 1]), (24, [0, 5]), (3, [5]):
        requests = [request(i, generated) for i in batch]
        expected = [texts[each.sequence][0][len(each.context) :][: each.limit] for each in requests]
        assert [result.tokens for result in model.propose(requests)[0]] == expected
    (unsure,), _ = model.propose([replace(request(2, 5), chances=[0.5] * CONFIDENCE_LEVELS, floor=0.3)])
    assert len(unsure.tokens) == 2
