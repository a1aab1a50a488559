from llguidance import LLParserLimits

MAX_BYTES = 256 << 10
TRIAL_SECONDS = 5
TRIAL_MEMORY = 2 << 30

# llguidance's own bounds keep a token's mask to some milliseconds. Its verbose errors would quote the reply.
PARSER = LLParserLimits(verbose_errors=False)
