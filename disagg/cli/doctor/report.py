"""Running `disagg doctor`, and showing what it finds as it goes."""

import json
import logging
import os
from collections import Counter
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict

from rich.table import Column, Table
from rich.text import Text

from disagg.cli.display import plain_console, printable
from disagg.cli.doctor.cluster import Cluster
from disagg.cli.doctor.device import check_devices
from disagg.cli.doctor.finding import Finding
from disagg.cli.doctor.ports import check_ports
from disagg.cli.doctor.transports import LLAMA_8B, check_transports
from disagg.config.errors import DisaggError
from disagg.config.settings import ListenSettings

_STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "fail": "bold red"}


def run_doctor(
    model: str | None,
    cluster: Cluster,
    address: ListenSettings,
    control_port: int,
    transfer_port: int,
    transport: str,
    as_json: bool,
) -> bool:
    """Run every check and print the findings. Return whether none failed."""
    ports = [("--port", address.port)]
    ports += [("--control-port", control_port)] if control_port else []
    ports += [("--transfer-port", transfer_port + rank) for rank in range(cluster.ranks[0]) if transfer_port]
    findings = []
    with closing(_examine(model, cluster, address.host, ports, transport)) as examination:
        for finding in examination:
            findings.append(finding)
            if not as_json:
                _print(finding)
    counts = Counter(finding.verdict for finding in findings)
    if as_json:
        print(json.dumps({"ok": not counts["fail"], "findings": list(map(asdict, findings))}, indent=2))
    else:
        tally = f"{counts['fail']} failed" if counts["fail"] else "Nothing failed"
        print(f"\n{tally}" + (f", with {counts['warn']} warning(s)." if counts["warn"] else "."))
    return not counts["fail"]


def _examine(
    model: str | None, cluster: Cluster, host: str, ports: list[tuple[str, int]], transport: str
) -> Generator[Finding, None, None]:
    yield from check_ports(host, ports)
    try:
        workers = cluster.workers()
    except DisaggError as error:
        yield Finding.failure("device", error)
        workers = []
    devices = list(check_devices(cluster, workers)) if workers else []
    yield from devices
    if not workers or any(finding.verdict == "fail" for finding in devices):
        yield Finding("model", "skip", "it and the transports need the device")
        return
    source, destination, layout = workers[0].devices[0], workers[-1].devices[0], LLAMA_8B
    if model is None:
        yield Finding("model", "skip", "name one to see whether it fits. The transports move Llama-8B's KV")
    else:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        # transformers takes seconds to import.
        from disagg.cli.doctor.fit import check_fit, whole_layout
        from disagg.models.families import read_config

        try:
            config = read_config(model, cluster.engine)
        except DisaggError as error:
            yield Finding("model", "fail", str(error))
        else:
            yield from check_fit(config, cluster)
            with suppress(DisaggError):  # `check_fit` has already reported it
                layout = whole_layout(config, cluster.engine, source)
    yield from check_transports(layout, source, destination, transport, needed=cluster.prefill > 0)


def _print(finding: Finding) -> None:
    row = Table.grid(Column(width=6), Column(width=10), Column(overflow="fold"))
    row.add_row(Text(finding.verdict, _STYLES[finding.verdict]), finding.check, printable(finding.found))
    if finding.advice:
        row.add_row("", "", Text(f"-> {printable(finding.advice)}", "bold"))
    plain_console().print(row)
