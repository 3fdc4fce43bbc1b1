"""Error message templates by server style. The "opaque" style states no limit."""

MAX_OUTPUT_MESSAGES = {
    "openai": "{name} is too large: {cap}. This model supports at most {limit} completion tokens, "
    "whereas you provided {cap}.",
    "schema": "Invalid '{name}': integer above maximum value. Expected a value <= {limit}, but got {cap} instead.",
    "range": "Invalid {name} value, the valid range of {name} is [1, {limit}]",
    "opaque": "The request is not valid for this deployment.",
}

CONTEXT_WINDOW_MESSAGES = {
    "openai": "This model's maximum context length is {limit} tokens. However, you requested {total} tokens "
    "({prompt} in the messages, {cap} in the completion). Please reduce the length of the messages or completion.",
    "vllm": "'{name}' is too large: {cap}. This model's maximum context length is {limit} tokens and your request "
    "has {prompt} input tokens ({cap} > {limit} - {prompt}).",
    "tgi": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= {limit}. "
    "Given: {prompt} `inputs` tokens and {cap} `max_new_tokens`",
    "opaque": "The request exceeds the available context size.",
}

RATE_LIMIT_MESSAGES = {
    "openai": "Rate limit reached for {model} on tokens per min (TPM): Limit {limit}, Used {used}, "
    "Requested {requested}. Please try again in {wait}s.",
    "litellm": "Rate limit exceeded for this key. Limit type: tokens. Current limit: {limit}, Remaining: {remaining}.",
    "azure": "Requests to this deployment have exceeded token rate limit of your current pricing tier. "
    "Please retry after {wait} seconds.",
    "opaque": "Too many requests.",
}

OPENAI_REQUEST_TOO_LARGE = (
    "Request too large for {model} on tokens per min (TPM): Limit {limit}, Requested {requested}. "
    "The input or output tokens must be reduced in order to run successfully."
)
