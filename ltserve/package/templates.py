"""Finding the chat templates among a checkpoint's or an adapter's files, as transformers finds them."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from ltserve.package.sources import TEMPLATE, TOOL_TEMPLATE
from ltserve.spec.errors import LtserveError

_FILE_NAMES = {"default": TEMPLATE, "tool_use": TOOL_TEMPLATE}
_LEGACY_FILES = "tokenizer_config.json", "chat_template.json"
TEMPLATE_SOURCES = TEMPLATE, TOOL_TEMPLATE, *_LEGACY_FILES


class _NamedTemplate(Struct):
    name: str
    template: str


class _Config(Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def find_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns each template's text, under the name of the file that transformers would now save it in.

    The result is empty, or has `TEMPLATE` and perhaps `TOOL_TEMPLATE`.
    """
    found: dict[str, str] = {}
    for name in filter(files.__contains__, TEMPLATE_SOURCES):
        try:
            text = files[name].decode("utf-8-sig")
            if name not in _LEGACY_FILES:
                found[name] = text
            elif TEMPLATE not in found:
                listed = msgspec.json.decode(text, type=_Config).chat_template or []
                named = [_NamedTemplate("default", listed)] if isinstance(listed, str) else listed
                found = {_FILE_NAMES[each.name]: each.template for each in named if each.name in _FILE_NAMES} | found
        except UnicodeDecodeError as error:
            raise LtserveError(f"{name} is not UTF-8: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise LtserveError(f"{name} is not valid: {error}") from None
    return found if TEMPLATE in found else {}
