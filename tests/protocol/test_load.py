import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from disagg.protocol.load import Load
from tests.support.workers import STEP_TIME

LOAD = Load(STEP_TIME, 1, 2, 3, 4.5, 6e9, 7, {"free": 8, "cached": 9, "active": 10, "leased": 0})


def exposed(load):
    return generate_latest(SimpleNamespace(collect=load.series)).decode()


def test_a_router_reads_what_a_worker_publishes():
    assert Load.parse(exposed(LOAD)) == LOAD


@pytest.mark.parametrize("value", [math.nan, math.inf, -1])
def test_a_senseless_value_fails_the_scrape(value):
    with pytest.raises(ValueError, match="negative or not finite"):
        Load.parse(exposed(replace(LOAD, backlog_s=value)))
