"""Chat templates, tokenising, streaming detokenising, stop strings, tool calls and grammars."""
