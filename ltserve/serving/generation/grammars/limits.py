from llguidance import LLParserLimits

MAX_BYTES = 256 << 10
VALIDATION_SECONDS = 5
VALIDATION_MEMORY = 2 << 30
TOKEN_SECONDS, BURST_SECONDS = 0.01, 0.3  # masks' CPU budget per token and at once; a JSON schema needs a hundredth

PARSER = LLParserLimits(verbose_errors=False)  # verbose errors would quote the reply
