"""Streams from URL with KEY for ever, by OpenAI's client with no retries, and prints a line as each begins and ends.

One thread keeps a long stream open, so that whatever happens to the cluster happens in the middle of one.
"""

import json
import os
import sys
import threading
import time

import openai

SHORT, LONG = 24, 160


def report(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def stream_for_ever(url, key, length, pause_s):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)
    request = {"model": "", "prompt": "The capital of France is", "max_tokens": length, "temperature": 0}
    while True:
        try:
            raw = client.completions.with_raw_response.create(**request, stream=True, extra_body={"ignore_eos": True})
            workers = {role: raw.headers.get(f"x-disagg-{role}") for role in ("prefill", "decode")}
            report(event="began", length=length, **workers)
            choices = [chunk.choices[0] for chunk in raw.parse()]
            assert choices[-1].finish_reason == "length"
            report(event="ended", length=length, text="".join(choice.text for choice in choices), **workers)
            time.sleep(pause_s)
        except Exception as error:
            report(event="failed", error=repr(error))
            time.sleep(1)


if __name__ == "__main__":
    threading.Thread(target=stream_for_ever, args=(*sys.argv[1:], LONG, 0), daemon=True).start()
    stream_for_ever(*sys.argv[1:], SHORT, 2)
