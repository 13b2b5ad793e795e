"""The most that the server takes. docs/serving.md lists these, and those of data/schemas.py."""

BODY_BYTES = 32 * 2**20
WAITING_ANSWERS = 256  # beside those that have a row
CHOICES = 128  # in one request: its prompts, times `n`, times its beams
BEAMS = 16
MESSAGES = 10_000
CHARACTERS_PER_TOKEN = 32  # a prompt with more than this for each token of the context is not read
STOPS = 64
STOP_CHARACTERS = 1000
TOP_LOGPROBS = 20
TOOLS = 1024
TOOLS_CHARACTERS = 1_000_000
FIELD_CHARACTERS = 250_000  # of a field that holds a schema, a constraint or a template's options
GRAMMAR_CHARACTERS = 8_000  # of a custom tool; llguidance follows its rules by recursion
TOKENIZED = 2_000_000  # characters for /tokenize, and tokens for /detokenize
TOKEN_SEQUENCES = 1024  # in `sequence_bias` or `bad_words_ids`, which every step looks through
NGRAM_TOKENS = 64

# Each answer of a request holds these for itself, so they count once for each.
PREDICTION_CHARACTERS = 500_000
PREDICTION_TEXTS = 1024
LISTED_TOKENS = 200_000  # in `logit_bias`, `stop_token_ids` and `generation_config`
LOGPROBS = 4_000_000  # one for each token that an answer may have, and for each alternative

# These are for all the media of one request together.
MEDIA = 100
MEDIA_BYTES = 32 * 2**20  # that are fetched, or read from files
FETCH_SECONDS = 20
REDIRECTS = 5
PIXELS = 64_000_000
ASPECT_RATIO = 200  # a processor that scales the shorter side up would make the other huge
PROCESSED_BYTES = 2**30  # of the tensors that the model's processor makes of the images
SOUND_SECONDS = 2 * 60 * 60
DECODED_REQUESTS = 2  # at one time. They run one by one, so the others can wait undecoded.
