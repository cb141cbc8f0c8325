"""What the dialects from OpenAI and vLLM share: their fields, logprobs, chunks and errors."""
