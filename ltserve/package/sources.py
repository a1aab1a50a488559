"""What a `MODEL` argument names, and finding a checkpoint's files on disk or on the hub."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ltserve.host.files import digest
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec

Kind = Literal["package", "program", "folder", "hub"]

TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    TOOL_TEMPLATE,
    "chat_template.json",
    "hf_quant_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HUB_SECONDS = 10


def kind_of(spec: BuildSpec) -> Kind:
    path = Path(spec.model)
    kind: Kind
    if spec.model and path.is_dir():
        kind = "folder"
    elif path.is_file():
        kind = "program" if path.suffix == ".py" else "package"
    elif path.suffix not in (".py", ".pt2") and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", spec.model):
        return "hub"
    else:
        raise LtserveError(f"{spec.model!r} does not exist; give a hub id, a checkpoint folder, a model.py or a .pt2")
    if spec.revision:
        raise LtserveError(f"a revision applies to a hub id, and {spec.model} is a local {kind}")
    return kind


def hub_commit(repository: str, revision: str | None) -> str:
    """Asks the hub, or its cache when the hub is out of reach or turned off."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(repository, revision):
        config = hf_hub_download(repository, "config.json", revision=revision, etag_timeout=HUB_SECONDS)
    return Path(config).parent.name


def hub_folder(repository: str, commit: str, names: list[str]) -> Path:
    """The commit's folder in the hub's cache, with those of `names` that the repository has."""
    from huggingface_hub import snapshot_download

    with _hub_errors(repository, commit):
        return Path(snapshot_download(repository, revision=commit, allow_patterns=names, etag_timeout=HUB_SECONDS))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def folder_digest(folder: Path) -> str:
    """Of the contents, since retraining in place may leave names, sizes and times as they were."""
    paths = [*(folder / name for name in (*TEXT_FILES, SHARD_INDEX, ADAPTER)), *sorted(folder.glob("*.safetensors"))]
    with ThreadPoolExecutor(4) as pool:
        return digest(*pool.map(file_digest, filter(Path.is_file, paths)))


@contextmanager
def _hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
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
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"the hub did not give it: {error.__cause__}"
        raise LtserveError(f"{repository} is not a local path, it is not all in the hub's cache, and {cause}") from None
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise LtserveError(f"cannot fetch {repository} from the hub: {error}") from None
