"""Request parameters. Every protocol builds these through msgspec, which enforces the bounds.

A sampling field left at `None` takes the model's default.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ltserve.text.effort import Effort
from ltserve.text.messages import MAX_MESSAGES, Message

MAX_TOOLS = 256

Count = Annotated[int, Meta(ge=0, lt=2**31)]
TokenId = Count
ThinkingTokens = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is no limit
Penalty = Annotated[float, Meta(ge=-2, le=2)]
LogprobCount = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=1024)]
Choices = Annotated[list[str], Meta(min_length=1)]
Tools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]
ToolMode = Literal["auto", "none", "required"]
CallCount = Annotated[int, Meta(ge=1, lt=2**31)]
Verbosity = Literal["low", "medium", "high"]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class StreamOptions(Struct, frozen=True, forbid_unknown_fields=True):
    include_usage: bool | None = None
    # Clients send these hints, which are ignored because they do not change the answer.
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(Struct, frozen=True, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None  # the model never sees `name` or `description`
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None


class FunctionName(Struct, frozen=True):
    name: str


class AllowedFunction(Struct, frozen=True):
    """Unknown fields are ignored, since clients may repeat the whole declaration."""

    type: Literal["function"]
    function: FunctionName


class AllowedTools(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Literal["auto", "required"]
    tools: Annotated[list[AllowedFunction], Meta(max_length=MAX_TOOLS)]


class NamedTool(Struct, frozen=True, forbid_unknown_fields=True):
    """A `tool_choice` that names the one function to call, or the functions that may be called."""

    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if not getattr(self, self.type) or (self.function and self.allowed_tools):
            raise ValueError(f"The type {self.type!r} needs `{self.type}`, and no other field")

    @property
    def names(self) -> set[str]:
        allowed = [tool.function for tool in self.allowed_tools.tools] if self.allowed_tools else [self.function]
        return {function.name for function in allowed if function}


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str


class PredictedOutput(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Params(Struct, frozen=True, kw_only=True):
    model: str | None = None


class SamplingParams(Params, frozen=True, kw_only=True):
    user: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=4096)] = {}


class GenerationParams(SamplingParams, frozen=True, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=1024)] = []
    prediction: PredictedOutput | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older names for the fields of `structured_outputs`.
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class CompletionParams(GenerationParams, frozen=True, kw_only=True):
    prompt: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    max_tokens: Count = 16
    logprobs: LogprobCount | None = None
    echo: bool = False
    logprob_start_len: Count = 0
    add_special_tokens: bool = True


class ChatParams(GenerationParams, frozen=True, kw_only=True):
    messages: Messages
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    add_generation_prompt: bool | None = None  # by default true, unless the final message is continued
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    thinking_token_budget: ThinkingTokens | None = None
    add_special_tokens: bool = False  # the template writes BOS itself
    chat_template_kwargs: dict[str, Any] = {}
    tools: Tools = []
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: CallCount | None = None

    @property
    def prompt_tools(self) -> Tools:
        """The model sees all the tools, unless it may call none."""
        choice = self.tool_choice
        return self.tools if (choice.names if isinstance(choice, NamedTool) else choice != "none") else []


class TokenizeParams(Params, frozen=True, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    add_generation_prompt: bool | None = None  # by default true, unless the final message is continued
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    add_special_tokens: bool | None = None  # by default true for `prompt` and false for `messages`
    chat_template_kwargs: dict[str, Any] = {}
    tools: Tools = []
    return_token_strs: bool = False


class EmbeddingParams(Params, frozen=True, kw_only=True):
    input: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is the model's limit


class DetokenizeParams(Params, frozen=True, kw_only=True):
    tokens: list[TokenId]


class UnloadParams(Params, frozen=True, kw_only=True):
    lora_name: str
    lora_int_id: int | None = None  # vLLM's clients send it


class LoadParams(Params, frozen=True, kw_only=True):
    lora_name: str
    lora_path: Annotated[str, Meta(max_length=4096)]
    load_inplace: bool = False  # vLLM needs it to replace an adapter; ltserve always replaces
    allow_base_mismatch: bool = False
