"""A prefill cell and a decode cell with no router: each request names the prefill cell."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import pytest
from cell import PATIENCE, eventually, free_port
from faults import CASES, Cell, Client
from namespaces import Host
from reference import TOLERANCE, Case, request_for

SHORT = next(case for case in CASES if len(case["prompt"]) == 96)
# So that a busy machine makes no transfer fail, where a test counts those that do.
PATIENT = ("--transfer-timeout", PATIENCE)


class Pair:
    def __init__(self, prefill: Client, decode: Client, host: str = "127.0.0.1") -> None:
        self.prefill, self.decode = prefill, decode
        port = int(prefill.nodes[0].wait_for_log(r"decode cells on \S+:(\d+)\n")[1])
        self.address = f"{host}:{port}"
        self.source: dict[str, object] = {"bootstrap_host": host, "bootstrap_port": port}

    def request(self, case: Case, salt: str = "") -> dict[str, Any]:
        """It scores no prompt, which the decode cell would have to compute for that."""
        return request_for(case) | self.source | {"logprob_start_len": -1, "cache_salt": salt}

    def check(self, case: Case, salt: str = "") -> Any:
        reply = self.decode.ok("/generate", self.request(case, salt))
        assert reply["output_ids"] == case["tokens"]
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(case["logprobs"], abs=TOLERANCE)
        return reply["meta_info"]

    def check_together(self, cases: Sequence[Case]) -> None:
        with ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(self.check, cases, map(str, range(len(cases)))))

    def settled(self, side: Client) -> Any:
        """That side's load, once every page has come back."""

        def free(cluster: Any) -> bool:
            load = cluster["load"]
            idle = load["used_tokens"] + load["open_transfers"] == 0
            return bool(idle and cluster["state"] == "ready")

        return side.watch(free, "the pages")["load"]

    def check_transfers_work(self) -> None:
        """One has to get through in the end, and all must be right meanwhile."""
        before = self.settled(self.decode)["transferred_tokens"]

        def probe() -> bool:
            self.check(SHORT, salt=str(random.random()))
            return bool(self.settled(self.decode)["transferred_tokens"] > before)

        eventually(probe, "a transfer")
        self.settled(self.prefill)


class PrefillCell(Cell):
    def __init__(self, *flags: object, hosts: Sequence[Host] = ()) -> None:
        port = free_port()
        mode = ["--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port]
        super().__init__(*mode, "--chunked-prefill-size", 64, *flags, hosts=hosts)
        self.bootstrap_address = f"{hosts[0].address if hosts else '127.0.0.1'}:{port}"


def decode_flags_for(bootstrap_address: str) -> list[str]:
    return ["--disaggregation-mode", "decode", "--disaggregation-prefill-addrs", bootstrap_address]


def decode_cell(prefill: PrefillCell, *flags: object, hosts: Sequence[Host] = ()) -> Cell:
    return Cell(*decode_flags_for(prefill.bootstrap_address), *flags, hosts=hosts)


@contextmanager
def pair(
    prefill_flags: Sequence[object] = (),
    decode_flags: Sequence[object] = (),
    both: Sequence[object] = PATIENT,
) -> Iterator[Pair]:
    prefill = PrefillCell(*both, *prefill_flags)
    with prefill, decode_cell(prefill, *both, *decode_flags) as decode:
        prefill.start()
        decode.start()
        yield Pair(prefill.ready(), decode.ready())
