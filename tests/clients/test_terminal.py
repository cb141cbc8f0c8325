"""`disagg chat`, `status` and `doctor`, run as a user runs them."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from disagg import LLM
from disagg.cli.doctor.cluster import Cluster
from disagg.cli.doctor.fit import check_fit
from disagg.cli.main import app
from disagg.config.settings import EngineSettings
from disagg.models.families import FAMILIES as SUPPORTED
from disagg.models.loader.config import ModelConfig, ModelFiles
from tests.support.checkpoints import FAMILIES, GQA, VOCAB, byte_tokenizer, random_model
from tests.support.cluster import COMMAND, Process, is_gone, read_metrics, serve, wait_for

KEY = "sésame"
CAPACITY = 32768
FLAGS = ("--num-kv-blocks", CAPACITY // 16, "--max-num-batched-tokens", 64, "--remote-prefill", "always")
ESCAPE = "\x1b[2J"
MODEL_NAME = f"[bold]tiny[/bold]:smile:{ESCAPE}"
GREEDY = ("--temperature", 0, "--max-tokens", 40)


def talkative_model(folder, phrase):
    """A random model that never ends a reply. A fifth of its tokens are the phrase, with a number after it."""
    model, tokenizer = random_model("llama"), byte_tokenizer()
    model.config.max_position_embeddings = CAPACITY
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token = None
    tokenizer.add_tokens([f"{phrase}{number}" for number in range(len(tokenizer), VOCAB)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def answer_to(cluster, *texts, system=None, max_tokens=40):
    """The API's own greedy answer. The texts are the user's and the model's in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    opening = [{"role": "system", "content": system}] if system else []
    body = {"messages": opening + messages, "temperature": 0, "max_tokens": max_tokens}
    return (
        cluster.http.post("/v1/chat/completions", json=body)
        .raise_for_status()
        .json()["choices"][0]["message"]["content"]
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = talkative_model(tmp_path_factory.mktemp("model"), f"[red]{ESCAPE}")
    with serve(model, *FLAGS, "--api-key", KEY, "--served-model-name", MODEL_NAME) as endpoint:
        endpoint.http.headers.update({b"Authorization": f"Bearer {KEY}".encode()})
        yield endpoint


def run(*arguments, stdin="", key=KEY):
    env = os.environ | ({"DISAGG_API_KEY": key} if key else {})
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in result.stderr
    return result


def assert_refused(result, words):
    assert result.returncode == 1 and not result.stdout
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1 and words in result.stderr


def shown(answer):
    """As `chat` should write it."""
    spelled = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\t\n"}
    return answer.lstrip("\n").translate(spelled | {ord("\r"): ""}).removesuffix("\n") + "\n"


class Terminal:
    """A command on a pseudo-terminal that is its controlling one, so that typing Ctrl-C sends the signal."""

    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        become = (
            "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL); "
            "os.execv(sys.argv[1], sys.argv[1:])"
        )
        env = os.environ | {"DISAGG_API_KEY": KEY, "TERM": "xterm", "COLUMNS": "120"}
        self.popen = subprocess.Popen(
            [sys.executable, "-c", become, *COMMAND, *map(str, arguments)], stdin=theirs, env=env
        )
        os.close(theirs)
        self._unread = b""

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, pattern):
        """All that was written up to the pattern's end."""

        def search():
            with suppress(OSError):
                if select.select([self._ours], [], [], 0.05)[0]:
                    self._unread += os.read(self._ours, 2**16)
            return re.search(pattern.encode(), self._unread)

        end = wait_for(search, timeout=60, pause=0).end()
        seen, self._unread = self._unread[:end], self._unread[end:]
        return seen.decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self._unread[-2000:])
        self.popen.kill()
        self.popen.wait()
        os.close(self._ours)


@contextmanager
def scripted(body, status=200):
    """A server with one answer to everything, for what a healthy router cannot be made to say. Gives its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def events(*contents):
    return "".join(f"data: {content if content == '[DONE]' else json.dumps(content)}\n\n" for content in contents)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


@pytest.fixture
def closed_port():
    with socket.socket() as bound:  # ours, and so nobody else's, but not listening
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def test_piped_lines_are_one_conversation_and_only_answers_reach_standard_output(cluster):
    result = run("chat", "--url", f"{cluster.url}/v1", "--system-prompt", "Be brief.", *GREEDY, stdin="one\n\ntwo\n")
    first = answer_to(cluster, "one", system="Be brief.")
    second = answer_to(cluster, "one", first, "two", system="Be brief.")
    assert ESCAPE in first + second and second != answer_to(cluster, "two", system="Be brief.")
    assert (result.returncode, result.stdout) == (0, shown(first) + shown(second))
    prefill, decode = (cluster.workers(role)[0]["id"] for role in ("prefill", "decode"))
    assert result.stderr.count(f"Prefilled on {prefill}, decoded on {decode}") == 2
    assert re.search(r"\(\d+ cached\) · 40 out\nqueue .+ · prefill .+ · hand-off .+ · decode ", result.stderr)
    assert "Cut off at the token limit" in result.stderr


def test_quick_sends_one_message(cluster):
    url = cluster.url.removeprefix("http://")
    assert run("chat", "--url", url, *GREEDY, "-q", "hi", stdin="unread\n").stdout == shown(answer_to(cluster, "hi"))
    assert run("chat", "--url", url, *GREEDY, "-q", "-", stdin="a\nb").stdout == shown(answer_to(cluster, "a\nb"))


def test_ctrl_c_stops_the_reply_and_not_the_chat(cluster):
    cancelled = cluster.metrics().get("disagg_requests_total{cancelled}", 0)
    with Terminal("chat", "--url", cluster.url, "--temperature", 0) as terminal:
        assert "[bold]tiny[/bold]:smile:\\x1b[2J" in terminal.expect("> ")
        terminal.type("go on\n")
        assert ESCAPE not in terminal.expect(r"\[red\]\\x1b\[2J")
        terminal.type("\x03")
        terminal.expect(r"(?s)Stopped\..*> ")
        cluster.assert_at_rest()
        assert cluster.metrics()["disagg_requests_total{cancelled}"] == cancelled + 1
        terminal.type("\x03")
        terminal.expect(r"(?s)Ctrl-D leaves.*> ")
        terminal.type("\x04")
        assert terminal.popen.wait(30) == 0


def test_a_refused_message_leaves_the_chat_running_and_new_forgets(cluster):
    with Terminal("chat", "--url", cluster.url, "--max-tokens", CAPACITY) as terminal:
        terminal.expect("> ")
        terminal.type("hi\n")
        terminal.expect(r"(?s)error: .*maximum context length.*> ")
    with Terminal("chat", "--url", cluster.url, "--max-tokens", 20) as terminal:
        prompt_tokens = []
        for keys in ("hi\n", "hi\n", "/new\nhi\n"):
            terminal.expect("> ")
            terminal.type(keys)
            prompt_tokens.append(int(re.findall(r"· (\d+) in", terminal.expect(r"20 out"))[-1]))
        assert prompt_tokens[0] == prompt_tokens[2] < prompt_tokens[1]


def test_reasoning_is_kept_apart_from_the_answer():
    with scripted(events(delta(reasoning="[b]Hm"), delta(reasoning="m."), delta(content="\n\nYes."), "[DONE]")) as url:
        result = run("chat", "--url", url, "--model-name", "m", "-q", "hi")
    assert result.stdout == "Yes.\n" and result.stderr.startswith("Reasoning: [b]Hmm.\n")


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ([{"error": {"message": f"no worker{ESCAPE}"}}, "[DONE]"], "no worker\\x1b[2J"),
        ([], "lost before its reply ended"),
    ],
)
def test_a_stream_that_fails_keeps_its_text_and_fails_the_command(ending, words):
    with scripted(events(delta(content="Half"), *ending)) as url:
        result = run("chat", "--url", url, "--model-name", "m", stdin="one\ntwo\n")
    assert (result.returncode, result.stdout) == (1, "Half\n") and words in result.stderr.splitlines()[-1]


def test_each_mistake_gets_one_line_that_says_what_to_do(cluster, closed_port):
    url = "--url", cluster.url
    assert_refused(run("chat", *url, "-q", "hi", key=None), "needs its API key: set DISAGG_API_KEY")
    assert_refused(run("status", *url, "--watch", key="wrong"), "refused that API key")
    assert_refused(run("status", *url, key="a\nb"), "--api-key holds a line break")
    assert_refused(run("chat", *url, "--model-name", "other", "-q", "hi"), "does not exist")
    assert_refused(run("chat", *url, "-q", " "), "the message is empty")
    assert_refused(run("chat", *url, "--max-tokens", 0), "--max-tokens 0")
    assert_refused(run("status", "--url", f"{cluster.url}/elsewhere"), "answers 404: check that --url")
    assert_refused(run("status", "--url", f"127.0.0.1:{closed_port}"), "(Connection refused): start `disagg serve`")
    assert_refused(run("status", "--url", "http://127.0.0.1:port"), "give http://HOST:PORT")
    with scripted("<html>") as other:
        assert_refused(run("status", "--url", other), "does not answer as a router does")


def test_status_gives_the_workers_own_figures(cluster):
    def decoder():
        status = json.loads(run("status", "--url", cluster.url, "--json").stdout)
        assert (status["model"], status["ready"]) == (MODEL_NAME, True)
        return next(worker for worker in status["workers"] if worker["role"] == "decode")

    with cluster.stream([7] * 320, max_tokens=CAPACITY - 320) as (_, tokens):
        next(tokens)
        load = wait_for(lambda: (load := decoder()["load"])["running"] and load)
        assert (load["running"], load["waiting"]) == (1, 0) and 320 <= load["kv_used_tokens"] <= CAPACITY
    cluster.assert_at_rest()
    worker = wait_for(lambda: (worker := decoder())["load"]["kv_used_tokens"] == 0 and worker)
    cached = 16 * read_metrics(worker["metrics_url"])["disagg_kv_blocks{cached}"]
    assert (worker["load"]["kv_cached_tokens"], worker["load"]["kv_capacity_tokens"]) == (cached, CAPACITY)
    table = run("status", "--url", cluster.url)
    assert table.returncode == 0
    assert table.stdout.startswith(f"[bold]tiny[/bold]:smile:\\x1b[2J at {cluster.url} is ready")
    assert re.search(rf"{worker['id']} +{worker['address']} +ready +0 +0 +\S+ +0% +\S+% +32,768", table.stdout)


def test_status_says_where_prompt_tokens_came_from(cluster):
    before = json.loads(run("status", "--url", cluster.url, "--json").stdout)["prompt_tokens"]
    replies = [cluster.post([8] * 100, max_tokens=1) for _ in range(2)]
    after = json.loads(run("status", "--url", cluster.url, "--json").stdout)["prompt_tokens"]
    assert [reply.headers.get("x-disagg-cached") for reply in replies] == [None, "pool=96"]
    assert {name: after[name] - before[name] for name in after if after[name] > before[name]} == {
        "pool": 96,
        "computed": 104,
    }
    assert re.search(r"prompt tokens: \S+% from the pool, .*% computed", run("status", "--url", cluster.url).stdout)


def test_watch_redraws_a_terminal_until_ctrl_c(cluster):
    with Terminal("status", "--url", cluster.url, "--watch", "--interval", 0.1) as terminal:
        terminal.expect(r"decode-\w+ .*ready\S* +0 ")
        with cluster.stream("text", max_tokens=CAPACITY - 16):
            assert "\x1b[1A" in terminal.expect(r"decode-\w+ .*ready\S* +1 ")  # the cursor went up
        terminal.type("\x03")
        terminal.expect(r"\x1b\[\?25h")  # and is shown again
        assert terminal.popen.wait(30) == 0


def test_status_fails_while_nothing_can_serve_and_watch_outlives_the_router(closed_port):
    with Process("router", "--worker", f"127.0.0.1:{closed_port}", "--port", 0) as router:
        url = "127.0.0.1:" + router.wait_for_log(r"listening on port (\d+)")[1]
        result = run("status", "--url", url)
        assert result.returncode == 1 and "not ready: no decode worker is ready" in result.stdout
        assert re.search(rf"127.0.0.1:{closed_port} +starting +- ", result.stdout)
        with Process("status", "--url", url, "--watch", "--json", "--interval", 0.1) as watcher:
            watcher.wait_for_log("starting")
            router.popen.send_signal(signal.SIGINT)
            watcher.wait_for_log(r"cannot reach.*\n")
            assert {json.loads(line)["ready"] for line in watcher.log.split("\n")[:-1]} == {False}


def test_doctor_measures_each_transport_and_passes_a_machine_that_can_serve(checkpoints):
    flags = "--device", "cpu", "--port", 0, "--num-kv-blocks", 100, "--json"
    with Process("doctor", checkpoints("llama"), *flags) as doctor:
        children = wait_for(lambda: len(found := psutil.Process(doctor.popen.pid).children()) > 1 and found, 200)
        assert doctor.popen.wait(300) == 0
        report = json.loads(doctor.log)
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert report["ok"] and findings["model"]["figures"]["kv_capacity_tokens"] == 1600
    assert all(findings[name]["figures"]["bytes_per_s"] > 0 for name in ("shm", "tcp"))
    assert "would use this one" in findings["shm"]["found"] and "would use" not in findings["tcp"]["found"]
    assert findings["cuda-ipc"]["verdict"] == "skip"
    wait_for(lambda: all(map(is_gone, children)))


def test_doctor_fails_and_says_what_to_change(tmp_path):
    AutoConfig.for_model("llama", **GQA | {"intermediate_size": 2**34}).save_pretrained(tmp_path)  # and no weights
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("doctor", tmp_path, "--device", "cpu", "--port", port, "--kv-transport", "cuda-ipc")
    assert result.returncode == 1 and re.search(r"^3 failed", result.stdout, re.M)
    for pattern in (
        rf"fail +ports +port {port} .* \(pid {os.getpid()}\) *\n +-> stop it, or change --port",
        r"fail +model .* 24576.00 GiB for weights in float32.*\n +-> use a smaller model",
        r"fail +cuda-ipc +it needs a GPU worker *\n +-> leave --kv-transport at auto",
    ):
        assert re.search(pattern, result.stdout), result.stdout


def test_doctor_fails_without_the_device():
    result = run("doctor", "--device", "cuda:99", "--port", 0)
    assert result.returncode == 1 and re.search(r"fail +device .*\n +-> change --device", result.stdout)


def fit_of(folder, prefill=1, **settings):
    cluster = Cluster(EngineSettings(device="cpu", **settings), prefill, decode=1)
    (finding,) = check_fit(ModelConfig(ModelFiles(str(folder)), list(SUPPORTED)), cluster)
    return finding


@pytest.mark.parametrize("name", FAMILIES)
def test_the_weights_size_from_a_config_is_that_of_transformers_model(name, tmp_path):
    (config := AutoConfig.for_model(FAMILIES[name][0], **FAMILIES[name][1])).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tensors = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}  # tied ones count once
    assert fit_of(tmp_path).figures["weights_bytes"] == sum(tensors.values())


@pytest.mark.parametrize("case", ["ngram", "draft_model", "mtp", "mtp-hybrid", "eagle3", "dflash"])
def test_the_fit_counts_a_drafter_as_a_worker_does(drafters, case):
    source, config = drafters(case)
    settings = {"kv_cache_memory_bytes": 2**22, "max_model_len": 100, "max_num_seqs": 2, "speculative_config": config}
    figures, plain = fit_of(source, **settings).figures, fit_of(source).figures
    assert (
        figures["kv_capacity_tokens"] == LLM(source, device="cpu", **settings)._engine.scheduler.cache.capacity_tokens
    )
    assert (figures["weights_bytes"] > plain["weights_bytes"]) == (case != "ngram")


def test_the_advice_for_a_model_that_does_not_fit_makes_it_fit(tmp_path):
    AutoConfig.for_model("llama", **GQA).save_pretrained(tmp_path)
    assert "--max-model-len 160 " in fit_of(tmp_path, num_kv_blocks=10).advice
    assert fit_of(tmp_path, num_kv_blocks=10, max_model_len=160).verdict == "ok"
    assert fit_of(tmp_path, tensor_parallel_size=3).advice == "give a --tensor-parallel-size of 1, 2, 4"
    # Two layers' MLPs take 1,536 bytes for each of the inner width, so these weights are 0.55 of what is free.
    share, unit = re.search(r"has ([\d.]+) (\w)iB", fit_of(tmp_path, prefill=0).found).groups()
    inner = int(0.55 * float(share) * {"M": 2**20, "G": 2**30}[unit] / 1536)
    AutoConfig.for_model("llama", **GQA | {"intermediate_size": inner}).save_pretrained(tmp_path)
    finding = fit_of(tmp_path, max_num_batched_tokens=1)
    assert finding.verdict == "fail" and finding.advice.startswith("pass --prefill 0")
    assert fit_of(tmp_path, prefill=0, max_num_batched_tokens=1).verdict == "ok"


def test_no_help_imports_anything_slow():
    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    script = (
        "import sys; from disagg.cli.main import app\n"
        "for words in [[], *([name] for name in sys.argv[1:])]: app([*words, '--help'], standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True, check=True)
    assert {"chat", "status", "doctor"} < set(names) and result.stdout.count("Usage: ") == len(names) + 1
    slow = {"torch", "transformers", "numpy", "aiohttp", "zmq", "kubernetes", "matplotlib", "huggingface_hub", "rich"}
    assert not slow & set(result.stderr.split())
