from llguidance import LLParserLimits

MAX_BYTES = 256 << 10
TRIAL_SECONDS = 5
TRIAL_MEMORY = 2 << 30
TOKEN_SECONDS, SPARE_SECONDS = 0.01, 0.3  # of CPU for masks. A schema's take a hundredth of that

PARSER = LLParserLimits(verbose_errors=False)  # which would quote the reply
