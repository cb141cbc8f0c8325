"""The facts about the command line, the chart, the Python API and profiles. The recorder and the tests share this."""

import inspect
import json
import re
import subprocess
from pathlib import Path

import typer
import yaml

from tests.released.facts import leaves, shape
from tests.released.models import PROMPT
from tests.support.cluster import COMMAND, SMALL

CHART = Path(__file__).parents[2] / "helm" / "disagg"
ENGINE_FLAGS = ("--device", "cpu", "--dtype", "float32", *SMALL)

_LLM_SETTINGS = {
    "revision": None,
    "device": "cpu",
    "dtype": "float32",
    "load_format": "auto",
    "quantize_activations": "never",
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "kv_cache_dtype": "auto",
    "block_size": 16,
    "gpu_memory_utilization": 0.5,
    "kv_cache_memory_bytes": None,
    "num_kv_blocks": 64,
    "tensor_parallel_size": 1,
    "enable_prefix_caching": True,
    "speculative_config": None,
}


def run(*arguments):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def commands(app):
    for name, command in typer.main.get_command(app).commands.items():
        signature = inspect.signature(command.callback)
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield f"{name} requires {[each.name for each in command.params if each.required]}"
        for parameter in command.params:
            spelling = f"argument {arguments.index(parameter)}" if parameter in arguments else parameter.opts[0]
            annotation = signature.parameters[parameter.name].annotation.__origin__
            kind = re.search(r"\b(int|float|bool|Path|str)\b", str(annotation))[0]
            for way in (kind, f"repeated {kind}") if parameter.multiple else (kind,):  # it may also be given once
                yield f"{name} {spelling}: {way}, default {json.dumps(parameter.default)}, variable {parameter.envvar}"
            for other in (*parameter.opts[1:], *parameter.secondary_opts):
                yield f"{name} {spelling} comes with {other}"
            if choices := re.search(r"One of: (.*)\.$", parameter.help or ""):
                yield from (f"{name} {spelling} takes {choice}" for choice in choices[1].split(", "))


def helm_defaults():
    return leaves("values", yaml.safe_load((CHART / "values.yaml").read_text()))


def helm_objects(installs, folder):
    """What an upgrade must find again. A selector cannot be changed, so it is one fact and may not grow."""
    for install, values in installs.items():
        (path := folder / f"{install}.json").write_text(json.dumps(values))
        least = "--set", "model=some/model", "--set", "image.repository=image", "--kube-version", "1.34.0"
        for each in filter(None, yaml.safe_load_all(run("helm", "template", "llm", CHART, "--values", path, *least))):
            kind, spec = each["kind"], each.get("spec", {})
            yield (name := f"{install}: {kind} {each['metadata']['name']}")
            if kind in ("Deployment", "Service"):
                yield f"{name} selects {json.dumps(spec['selector'], sort_keys=True)}"
                owner = spec if kind == "Service" else spec["template"]["spec"]["containers"][0]
                yield from (f"{name} has the port {json.dumps(port, sort_keys=True)}" for port in owner["ports"])
            elif kind == "Secret":
                yield from (f"{name} has the key {key}" for key in each.get("data", {}) | each.get("stringData", {}))


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires {[p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]}"
    for index, p in enumerate(parameters):
        if p.kind != p.VAR_KEYWORD:
            yield f"{name} takes {p.name}" + ("" if p.default is p.empty else f", default {p.default!r}")
        if p.kind == p.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {p.name} at position {index}"


def _attributes(value):
    if isinstance(value, list | tuple):
        return [_attributes(each) for each in value]
    if isinstance(value, dict):  # logprobs, by token id
        return {f"<{type(key).__name__}>": _attributes(each) for key, each in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    public = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {name: _attributes(each) for name, each in public.items() if not callable(each)}


def python_api(model):
    from disagg import LLM, SamplingParams

    llm = LLM(model, tokenizer=model, **_LLM_SETTINGS)
    functions = {"SamplingParams": SamplingParams, "LLM": LLM, "LLM.generate": llm.generate, "LLM.chat": llm.chat}
    for name, function in functions.items():
        yield from _signature(name, function)
    yield from leaves("SamplingParams()", _attributes(SamplingParams()))
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
    calls = {
        "generate(text)": (llm.generate, "Hello"),
        "generate(ids)": (llm.generate, PROMPT),
        "generate(batch)": (llm.generate, [{"prompt_token_ids": PROMPT}, {"prompt": "Hello"}]),
        "chat": (llm.chat, [{"role": "user", "content": "Hello"}]),
    }
    for name, (call, prompt) in calls.items():
        results = call(prompt, params, use_tqdm=False)
        yield from shape(name, _attributes(results))
        yield f"{name} gives {[result.outputs[0].token_ids for result in results]}"
        yield f"{name} reuses {[result.num_cached_tokens for result in results]}"


def written_profile(model, path):
    run(*COMMAND, "profile", model, "--output", path, *ENGINE_FLAGS)
    profile = json.loads(path.read_text())
    yield from shape("profile", profile)
    yield from leaves("profile", {name: profile[name] for name in profile.keys() - {"model", "step_time", "timings"}})


def plan(profile):
    workload = "--limit", 40, "--input-len", 40, "--output-len", 8
    return json.loads(run(*COMMAND, "plan", "--profile", profile, "--gpus", 2, *workload, "--json"))
