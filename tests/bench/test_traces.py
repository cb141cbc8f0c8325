import gzip
import json
from pathlib import Path

import pytest

from disagg.bench.load.prompts import make_prompt
from disagg.bench.load.traces import read_trace
from disagg.bench.load.workload import Arrival, Workload
from disagg.config.errors import DisaggError

DATA = Path(__file__).parents[3] / "shared" / "data"
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-04 23:59:58.5000000,1200,7\n2024-03-05 00:00:01.0000000,30,9\n"
ROWS = [
    {"timestamp": 1000, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]},
    {"timestamp": 3500, "input_length": 30, "output_length": 9, "hash_ids": [3]},
]
MOONCAKE = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Workload.select(read_trace(path), None, None).arrivals

    return read


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        gzip.compress(AZURE.encode()),
        "Conversations\n\n" + AZURE.replace("\n2024-03-05", "\n,,\n" + HEADER + "2024-03-05") + "\n\n",
        AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        AZURE.replace("1200", '"1,200"').replace("30,", "30.0,").lower(),
        HEADER + "2024-03-05T01:00:01+01:00,30,9\n2024-03-04T23:59:58.5Z,1200,7",
        HEADER + "3/12/2024 11:59:58.5 PM,1200,7\n3/13/2024 12:00:01 AM,30,9",
        HEADER + "12.03.2024 23:59:58.5,1200,7\n13.03.2024 00:00:01,30,9",
        ",Generated Tokens,TIMESTAMP,context_tokens\n0,7,2024-03-04 10:00:00,1200\n1,9,2024-03-04 10:00:02.5,30",
    ],
)
def test_azure_as_people_save_it(read, content):
    assert read(content) == [Arrival(0, 1200, 7), Arrival(2.5, 30, 9)]


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        MOONCAKE.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps(ROWS, indent=2),
        'timestamp,input_length,output_length,hash_ids\n1000,1200,7,"[0, 1, 2]"\n3500,30,9,[3]',
    ],
)
def test_mooncake_as_people_save_it(read, content):
    assert read(content) == [Arrival(0, 1200, 7, (0, 1, 2)), Arrival(2.5, 30, 9, (3,))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no requests"),
        ("when,in,out\n1,2,3", "has no requests: expected .* ContextTokens"),
        ("TIMESTAMP,ContextTokens\n2024-03-04 10:00:00,1", "line 2: GeneratedTokens is missing"),
        (b"PK\x03\x04", "save it as CSV"),
        (MOONCAKE[:-9], "line 2: this is not whole JSON"),
        (MOONCAKE.replace('"output_length": 9, ', ""), "line 2: output_length is missing"),
        (MOONCAKE.replace("30", "-30"), "line 2: input_length is -30"),
        (MOONCAKE.replace("[3]", "[3, 4, 5]"), "line 2: 3 hash_ids for 30 tokens"),
        (AZURE.replace("1200", "1,200"), "line 2: 4 cells under 3 names"),
        (AZURE.replace("1200", "1.200"), "line 2: ContextTokens is '1.200'"),
        (HEADER + "59:58.5,1,1", "line 2: TIMESTAMP .* not a date and a time"),
        (HEADER + "3/4/2024 23:59,1,1", "line 2: TIMESTAMP .* with seconds"),
        (HEADER + "03/04/2024 23:59:58,1,1\n03/05/2024 00:00:01,1,1", "line 3: .* day or its month first"),
    ],
)
def test_a_bad_trace_names_the_line_and_the_cause(read, content, message):
    with pytest.raises(DisaggError, match=message):
        read(content)


def test_requests_that_are_left_out_are_counted_and_a_rate_keeps_the_pattern():
    arrivals = [Arrival(at, prompt, 2) for at, prompt in ((5, 99), (6, 8), (7, 0), (7, 8), (10, 8), (11, 8))]
    workload = Workload.select(arrivals, 5, 10)
    assert (workload.too_long, workload.empty, workload.rate) == (1, 1, 0.5)
    assert [arrival.at_s for arrival in workload.at_rate(2)] == [0, 0.25, 1]


def test_prompts_share_just_what_the_trace_says():
    ids = [(1, 2, 3), (1, 2, 4), (1, 2, 3), ()]
    first, fork, other_run, unshared = (
        make_prompt(Arrival(0, 1200, 1, each), index, "b" if index == 2 else "a", True)
        for index, each in enumerate(ids)
    )
    assert len(first) == len(unshared) == 1200 and first[:1024] == fork[:1024]
    assert first[1024:1040] != fork[1024:1040] and other_run[:16] != first[:16] != unshared[:16]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public traces in ../shared/data")
@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("mooncake/conversation_trace.jsonl", (12031, 12035, 59)),
        ("azure/AzureLLMInferenceTrace_conv.csv", (19366, 1155, 58)),
    ],
)
def test_the_public_traces_have_their_published_sizes(name, facts):
    arrivals = Workload.select(read_trace(DATA / name), None, None).arrivals
    mean = sum(arrival.prompt_tokens for arrival in arrivals) / len(arrivals)
    assert (len(arrivals), round(mean), round(arrivals[-1].at_s / 60)) == facts
