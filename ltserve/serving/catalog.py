"""The models that one process serves, by name."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.engine.runtimes import Runtime
from ltserve.monitoring import request_context
from ltserve.package.reader import Package
from ltserve.serving.adapters.catalog import AdapterCatalog
from ltserve.serving.generation.classifier import Classifier
from ltserve.serving.generation.embedder import Embedder
from ltserve.serving.generation.images import ImageLoader
from ltserve.serving.generation.language import LanguageService, fingerprint
from ltserve.serving.generation.offload import Offload
from ltserve.serving.generation.params import TokenizeParams
from ltserve.serving.generation.predictor import VERSION, Predictor
from ltserve.serving.monitor import Monitor
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DataStore
from ltserve.serving.workspace.workspace import Workspace
from ltserve.spec.errors import InvalidRequest, LtserveError, NotFound, format_names
from ltserve.spec.options import ServerOptions
from ltserve.text.model import TemplateChoice

Served = LanguageService | Embedder | Classifier | Predictor
S = TypeVar("S", bound=Served)
Card = dict[str, Any]  # a model's entry in /v1/models

_KIND_DESCRIPTIONS = {
    "language": "a language model, for completions and chats",
    "embedding": "an embedding model, for /v1/embeddings",
    "classification": "a classification model, for /classify and /v1/rerank",
    "tensor": "a tensor model, for the Open Inference Protocol",
}


def no_model(kind: str) -> NotFound:
    return NotFound(f"This server has no {kind} model", param="model", code="model_not_found")


class Catalog:
    """The served models. Only the first language model gets the workspace, the adapters and `--chat-template`."""

    def __init__(
        self,
        runtimes: Sequence[Runtime],
        sources: Sequence[str],
        open_store: Callable[[str], DataStore],
        template: TemplateChoice,
        options: ServerOptions,
    ) -> None:
        given = options.served_model_names
        names = given + [_default_name(*each) for each in zip(runtimes, sources, strict=True)][len(given) :]
        if duplicates := {name for name in names if names.count(name) > 1}:
            raise LtserveError(
                f"two models are named {format_names(duplicates)}; give --served-model-name once for each MODEL"
            )
        options, offload = replace(options, served_model_names=names), Offload()
        loader = ImageLoader(offload, options.allowed_media_domains)
        self.reads_images = any(isinstance(runtime, Engine) and runtime.images for runtime in runtimes)
        self.models: dict[str, Served] = {}
        self.workspace: Workspace | None = None
        self._created = int(time.time())
        for name, runtime in zip(names, runtimes, strict=True):
            if not isinstance(runtime, Engine):
                if isinstance(runtime.package, Package):
                    encoder = Embedder if runtime.package.manifest.kind == "embedding" else Classifier
                    self.models[name] = encoder(name, runtime, runtime.package, offload)
                else:
                    self.models[name] = Predictor(name, runtime, offload)
            elif self.workspace:
                self.models[name] = LanguageService(name, runtime, offload, None, TemplateChoice(), loader)
            else:
                adapters = AdapterCatalog(store := open_store(runtime.manifest.weights_digest), runtime, name, options)
                service = LanguageService(name, runtime, offload, adapters, template, loader)
                self.models[name], self.workspace = service, Workspace(service, store, adapters, options)
        self._primary = self.workspace.service if self.workspace else None
        if not self._primary and (options.adapters or options.adapter_dir or options.chat_template):
            raise LtserveError("--adapter, --adapter-dir and --chat-template need a language model, and none is served")
        self.monitor = Monitor(dict(zip(names, runtimes, strict=True)), self.workspace, options.metrics_prefix)

    async def ready(self) -> None:
        await asyncio.gather(*(model.engine.ready() for model in self.models.values()))

    def named(self, name: str) -> Served:
        """Return the model with this name. An adapter's name gives its base model."""
        if name in self.models:
            return self.models[name]
        if self.workspace and self.workspace.adapters.has(name):
            return self.workspace.service
        raise NotFound(
            f"The model {name!r:.200} does not exist; this server has {', '.join(map(repr, self.models))}"
            + (", and the adapters that /v1/models lists" if self._primary else ""),
            param="model",
            code="model_not_found",
        )

    def find(self, name: str | None, *kinds: type[S]) -> S:
        """Return the named model, which must be of one of `kinds`, or with no name the first such model."""
        for model in [self.named(name)] if name else self.models.values():
            if isinstance(model, kinds):
                request_context.current().model = name or model.name
                return model
        if name:
            raise InvalidRequest(f"The model {name!r} is {_KIND_DESCRIPTIONS[model.kind]}", param="model")
        raise no_model(kinds[0].kind)

    def reranker(self, name: str | None) -> Classifier:
        """Return the named classifier, or with no name the first that has one label, as only those can rerank."""
        able = (each.name for each in self.models.values() if isinstance(each, Classifier) and len(each.labels) == 1)
        return self.find(name or next(able, None), Classifier)

    def predictor(self, name: str, version: str) -> Predictor:
        model = self.find(self.named(name).name, Predictor)
        if version not in ("", VERSION):
            raise NotFound(f"The model {name!r} has no version {version!r:.80}; it has {VERSION!r}")
        return model

    async def tokenize(self, params: TokenizeParams) -> dict[str, Any]:
        """Tokenize with the named model. With no name, a language model is preferred to an encoder."""
        name = params.model or (self._primary.name if self._primary else None)
        kinds: tuple[type[LanguageService | Embedder | Classifier], ...] = LanguageService, Embedder, Classifier
        ids = await (model := self.find(name, *kinds)).tokenize(params)
        pieces = list(map(model.piece, ids)) if params.return_token_strs else None
        return {"count": len(ids), "max_model_len": model.max_model_len, "tokens": ids, "token_strs": pieces}

    def cards(self) -> list[Card]:
        adapters = self.workspace.adapters.served() if self.workspace else []
        others = [self.adapter_card(adapter) for adapter in adapters if adapter.id not in self.models]
        return [*map(self.card, self.models), *others]

    def card(self, name: str) -> Card:
        model = self.named(name)
        if self.workspace and name not in self.models:
            return self.adapter_card(self.workspace.adapters.get(name))
        return {
            "id": name,
            "created": self._created,
            "owned_by": "ltserve",
            "kind": model.kind,
            "parent": None,
            "max_model_len": model.max_model_len,
            "reads_images": isinstance(model, LanguageService) and model.engine.images is not None,
            "system_fingerprint": fingerprint(model.engine.package.digest),
        }

    def adapter_card(self, adapter: AdapterRecord) -> Card:
        assert self._primary
        card = self.card(self._primary.name) | {"id": adapter.id, "created": adapter.created_at}
        card |= {"parent": self._primary.name, "system_fingerprint": self._primary.fingerprint(adapter)}
        if adapter.canary:
            card["canary_fingerprint"] = self._primary.fingerprint(adapter.canary)
        return card


def _default_name(runtime: Runtime, source: str) -> str:
    return runtime.package.manifest.name if isinstance(runtime.package, Package) else Path(source).stem
