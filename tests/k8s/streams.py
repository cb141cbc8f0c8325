"""Streams from URL for ever, two at a time, by OpenAI's client with no retries, and prints a line for each."""

import json
import os
import sys
import threading
import time

import openai


def stream_for_ever():
    client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="key", max_retries=0, timeout=120)
    while True:
        try:
            raw = client.completions.with_raw_response.create(
                model="", prompt="The capital of France is", max_tokens=24, temperature=0, stream=True
            )
            choices = [chunk.choices[0] for chunk in raw.parse()]
            assert choices[-1].finish_reason
            result = {role: raw.headers.get(f"x-disagg-{role}") for role in ("prefill", "decode")}
            result["text"] = "".join(choice.text for choice in choices)
        except Exception as error:
            result = {"error": repr(error)}
        os.write(1, json.dumps(result).encode() + b"\n")
        time.sleep(1)


if __name__ == "__main__":
    threading.Thread(target=stream_for_ever, daemon=True).start()
    stream_for_ever()
