"""What a `MODEL` argument names, and finding a checkpoint's files on disk or on the hub."""

import hashlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from ltserve.host.files import digest
from ltserve.spec.errors import LtserveError, format_names
from ltserve.spec.options import BuildSpec

Kind = Literal["package", "program", "folder", "hub"]

TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    TOOL_TEMPLATE,
    "chat_template.json",
    PREPROCESSOR,
    PROCESSOR,
    "hf_quant_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

TEXT_MODEL, IDEFICS_TEXT_MODEL = TEXT_MODELS = "model.language_model.", "model.text_model."
"""Where transformers keeps a multimodal model's text model."""
VISION_TOWERS = r"(model\.)?(vision_(tower|model|embedder)|visual|multi_modal_projector|connector|embed_vision)\."
TOWERS = rf"({VISION_TOWERS}|(model\.)?(audio_tower|embed_audio)\.)"
"""Matches the start of the names of a multimodal model's other tensors, which text never passes through."""


def kind_of(spec: BuildSpec) -> Kind:
    path = Path(spec.model)
    kind: Kind
    if spec.model and path.is_dir():
        kind = "folder"
    elif path.suffix.lower() == ".gguf":
        raise gguf_error(spec.model)
    elif path.is_file():
        kind = "program" if path.suffix == ".py" else "package"
    elif path.suffix not in (".py", ".pt2") and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", spec.model):
        return "hub"
    else:
        raise LtserveError(f"{spec.model!r} does not exist; give a hub id, a checkpoint folder, a model.py or a .pt2")
    if spec.revision:
        raise LtserveError(f"a revision applies to a hub id, and {spec.model} is a local {kind}")
    return kind


def gguf_error(model: str) -> LtserveError:
    return LtserveError(
        f"{model} is in llama.cpp's GGUF format, which is not supported; give the 16-bit model that it was made from "
        "(its model card names it as `base_model`), and add --quant for a small package"
    )


def hub_commit(repository: str, revision: str | None) -> str:
    """Resolves a revision to a commit. The hub's cache answers when the hub is unreachable or turned off."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    with _hub_errors(repository, revision):
        try:
            return _download(hf_hub_download, repository, filename="config.json", revision=revision).parent.name
        except errors.RemoteEntryNotFoundError:
            with _request_timeouts():
                if any(name.endswith(".gguf") for name in list_repo_files(repository, revision=revision)):
                    raise gguf_error(repository) from None
            raise


def hub_folder(repository: str, commit: str, names: list[str]) -> Path:
    """Downloads `names`, and returns the commit's cache folder. A file is absent only if the commit lacks it."""
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download, try_to_load_from_cache

    with _hub_errors(repository, commit):
        config = try_to_load_from_cache(repository, "config.json", revision=commit)
        if isinstance(config, str) and not _unknown_to_cache(repository, commit, names):
            return Path(config).parent  # a commit never changes, so the hub has nothing to add
        folder = _download(snapshot_download, repository, revision=commit, allow_patterns=names)
        if unknown := _unknown_to_cache(repository, commit, names):
            try:
                with _request_timeouts():
                    listed = list_repo_files(repository, revision=commit)
            except Exception as error:
                raise LtserveError(
                    f"the hub's cache may hold only a part of {repository}: it does not know whether the model has "
                    f"{format_names(unknown, len(unknown))}, and {_why_unavailable(error)}; run this once where the "
                    f"hub can be reached, or give {folder} as the model if you know that it is complete"
                ) from None
            for name in set(unknown).intersection(listed):
                _download(hf_hub_download, repository, filename=name, revision=commit)
        return folder


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def folder_digest(folder: Path) -> str:
    """Hashes a checkpoint's contents, since retraining in place may leave names, sizes and times unchanged."""
    paths = [*(folder / name for name in (*TEXT_FILES, SHARD_INDEX, ADAPTER)), *sorted(folder.glob("*.safetensors"))]
    with ThreadPoolExecutor(4) as pool:
        return digest(*pool.map(file_digest, filter(Path.is_file, paths)))


def _unknown_to_cache(repository: str, commit: str, names: list[str]) -> list[str]:
    """The files that the hub's cache neither holds nor knows to be absent from the commit."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    # A cache that was filled file by file has no list of the commit's files, and the client then takes it for whole.
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = {file.path for file in get_cached_repo_tree(repository, revision=commit)}
        names = [name for name in names if name in listed]
    return [name for name in names if try_to_load_from_cache(repository, name, revision=commit) is None]


def _download(function: Callable[..., Any], repository: str, **options: Any) -> Path:
    """Call one of the client's download functions, and fall back on its cache if the network fails."""
    from huggingface_hub import errors

    try:
        with _request_timeouts():
            return Path(function(repository, **options))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
        raise
    except Exception:
        # The client falls back by itself after some failures, but not after a proxy's error or a cut reply.
        with suppress(errors.LocalEntryNotFoundError):
            return Path(function(repository, **options, local_files_only=True))
        raise


@contextmanager
def _request_timeouts() -> Iterator[None]:
    """Give HF_HUB_ETAG_TIMEOUT to the requests that the client sends with no timeout, as it does to list files."""
    from huggingface_hub import constants, get_session

    def set_timeout(request: Any) -> None:
        phases = request.extensions["timeout"].items()
        request.extensions["timeout"] = {phase: seconds or constants.HF_HUB_ETAG_TIMEOUT for phase, seconds in phases}

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)


@contextmanager
def _hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    """Turn whatever the hub's client raises into a message for the user."""
    from huggingface_hub import errors

    try:
        yield
    except LtserveError:
        raise
    except errors.GatedRepoError:
        raise LtserveError(
            f"{repository} is gated: accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise LtserveError(f"{repository} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise LtserveError(
            f"{repository} is not a local path and was not found on the hub; if it is private, set HF_TOKEN"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        cause = _why_unavailable(error.__cause__ or error)
        raise LtserveError(f"{repository} is not a local path, it is not all in the hub's cache, and {cause}") from None
    except (OSError, errors.EntryNotFoundError) as error:
        raise LtserveError(f"cannot fetch {repository} from the hub: {error}") from None
    except Exception as error:  # the client's releases use different HTTP libraries, whose errors share no other base
        raise LtserveError(
            f"cannot fetch {repository}, as {_why_unavailable(error)}; check the network, HF_ENDPOINT and HTTPS_PROXY"
        ) from None


def _why_unavailable(error: BaseException) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    return f"the request to the hub failed ({type(error).__name__}: {error})"
