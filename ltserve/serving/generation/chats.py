"""Turns a chat request's messages and reasoning parameters into a prompt."""

from typing import Any

from ltserve.serving.generation.params import ChatParams, TokenizeParams, Tools
from ltserve.spec.errors import InvalidRequest
from ltserve.text.messages import Message
from ltserve.text.template import ChatTemplate


def render(template: ChatTemplate, messages: list[Message], params: ChatParams | TokenizeParams, tools: Tools) -> str:
    variables = template_variables(template, params)
    if not params.continue_final_message:
        prompting = params.add_generation_prompt is not False
        return template.render(messages, add_generation_prompt=prompting, variables=variables, tools=tools or None)
    if params.add_generation_prompt:
        raise InvalidRequest(
            "`continue_final_message` cannot go with `add_generation_prompt`; leave that out",
            param="continue_final_message",
        )
    return template.render_unfinished(messages, variables=variables, tools=tools or None)


def thinking_budget(template: ChatTemplate, params: ChatParams) -> int | None:
    """The limit on reasoning tokens. An effort of `none` is a limit of 0, unless the template's switch is turned on."""
    given = params.chat_template_kwargs
    if params.reasoning_effort == "none" and not any(
        given.get(name) and given[name] != "none" for name in template.effort.variables("none")
    ):
        return 0
    return None if params.thinking_token_budget == -1 else params.thinking_token_budget


def template_variables(template: ChatTemplate, params: ChatParams | TokenizeParams) -> dict[str, Any]:
    """Adds the effort and the verbosity. Agents send both to any model, so neither is ever refused."""
    variables = template.effort.variables(params.reasoning_effort) if params.reasoning_effort else {}
    return variables | ({"verbosity": params.verbosity} if params.verbosity else {}) | params.chat_template_kwargs
