"""The most that the server takes. docs/serving.md lists these."""

BODY_BYTES = 32 * 2**20
WAITING_ANSWERS = 256  # beside those that have a row
CHOICES = 128  # in one request: its prompts, times `n`
MESSAGES = 10_000
CHARACTERS_PER_TOKEN = 32  # a prompt with more than this for each token of the context is not read
PREDICTION_CHARACTERS = 500_000
SCHEMA_CHARACTERS = 250_000
TOOLS_CHARACTERS = 1_000_000
STOPS, STOP_CHARACTERS = 64, 1000
TOP_LOGPROBS = 20
MEDIA = 100
