"""The operator adds, drains and replaces a router's cells, and no client notices."""

import http.client
import itertools
import json
import signal
import socket
from contextlib import ExitStack, closing
from urllib.parse import quote

import deployments
import pytest
from cell import PATIENCE, Node, eventually, free_port
from faults import CASES, MODEL, ON_CPU, Client, Load, children_of, send
from namespaces import lan
from reference import FOLDER, check_reply, request_for
from test_router import STUCK, Fleet, frozen_ranks, pid_of, stream_through, text_of, until_cells

ADMIN = ("--admin-api-key", "operator")


def call(router, method, path, body=None, key="operator"):
    with closing(http.client.HTTPConnection("127.0.0.1", router.port, timeout=PATIENCE)) as link:
        link.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {key}"})
        reply = link.getresponse()
        text = reply.read().decode()
        return reply.status, json.loads(text) if text.startswith("{") else text


def add(router, cell, worker_type="regular"):
    status, reply = call(router, "POST", "/workers", {"url": cell.url, "worker_type": worker_type})
    assert status == 202, reply
    eventually(lambda: call(router, "GET", reply["location"])[1]["is_healthy"], "the new cell")


def remove(router, worker_id):
    assert call(router, "DELETE", f"/workers/{worker_id}")[0] == 202
    eventually(lambda: call(router, "GET", f"/workers/{worker_id}")[0] == 404, "the cell to drain")


class Transferring(Client):
    """Each of its prompts is new to every cache, and is not scored, so its KV is transferred."""

    salts = itertools.count()

    def check_stream(self, case):
        body = request_for(case) | {"logprob_start_len": -1, "cache_salt": str(next(self.salts))}
        last = list(self.stream(body))[-1]
        assert last.get("output_ids") == case["tokens"], last


def test_a_rolling_replacement_of_four_prefill_and_eight_decode_ranks_loses_no_request(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(deployments.disaggregated_config(FOLDER / MODEL, free_port()))
    shared = (*ADMIN, "--kv-cache-dtype", "auto", "--transfer-timeout", PATIENCE)
    launch = ("serve", "--dialect", "trtllm", "--config", config, "--port", 0, *ON_CPU, *shared)
    with Fleet() as fleet:
        router = Transferring(fleet.start(*launch, "--stall-timeout", PATIENCE).nodes)
        router.nodes[0].wait_for_log("ready at")
        old = zip(
            call(router, "GET", "/workers")[1]["workers"], children_of(pid_of(router)), strict=True
        )
        with Load(router, cases=CASES[3:6]) as load:
            for (worker, pid), ranks in zip(old, (4, 8), strict=True):
                role = worker["worker_type"]
                layout = ("--tp", ranks, "--dp", ranks, "--ep", ranks, "--enable-dp-attention")
                mode = ("--disaggregation-mode", role, "--disaggregation-bootstrap-port", 0)
                add(router, fleet.cell(*layout, *mode, *shared, "--stall-timeout", PATIENCE), role)
                remove(router, worker["id"])
                send([pid], signal.SIGKILL)
                load.wait_for_replies()

        def all_transferred(cluster):
            return all(cell["load"]["transferred_tokens"] > 0 for cell in cluster["cells"])

        router.check_stream(CASES[5])
        cluster = router.watch(all_transferred, "the new cells to report a transfer")
        assert [(cell["role"], len(cell["ranks"])) for cell in cluster["cells"]] == [
            ("decode", 8),
            ("prefill", 4),
        ]
        assert cluster["incidents"] == []


def test_under_srun_each_task_restarts_its_own_node(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        'context_servers: {urls: ["127.0.0.1:8336"]}\n'
        'generation_servers: {tensor_parallel_size: 2, urls: ["127.0.0.1:8337"]}'
    )
    words = ("serve", FOLDER / MODEL, "--dialect", "trtllm", "--config", config, "--port", 0)
    step = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "1(x3)"}
    with lan(1) as network, ExitStack() as stack:
        [host] = network.hosts
        tasks = []
        for task in "012":
            env = step | {"SLURM_PROCID": task, "SLURM_NODEID": task}
            tasks.append(stack.enter_context(Node(*words, *ON_CPU, env=env, prefix=host.prefix)))
        tasks[0].wait_for_log("ready at")
        router = Client(tasks, host)
        router.settled_cluster()  # By then, both nodes have heard that their cell is ready.
        router.check_stream(CASES[3])
        for task in tasks[1:]:
            send(children_of(task.process.pid), signal.SIGKILL)
            task.wait_for_log("signal 9.*starting it again")
            router.check_stream(CASES[3])
        assert [task.stop() for task in tasks] == [0, 0, 0]


def test_a_stream_leaves_a_removed_cell_when_the_drain_ends():
    with Fleet() as fleet:
        old, new = fleet.cell(*STUCK), fleet.cell()
        router = fleet.router(*ADMIN, "--drain-timeout", 0, "--max-replays", 0)
        assert call(router, "POST", f"/add_worker?url={old.url}")[0] == 200
        until_cells(router, "ready")
        router.nodes[0].wait_for_log("ready at")

        def replace():
            frozen_ranks(old)
            add(router, new)
            assert old.url in text_of(router.url + "/metrics")
            assert router.ok("/get_server_info")["dp_size"] == 2
            assert call(router, "POST", f"/remove_worker?url={quote(old.url, safe='')}")[0] == 200

        check_reply(CASES[3], stream_through(router, request_for(CASES[3]), replace))
        until_cells(router, "ready")
        assert call(router, "GET", "/list_workers") == (200, {"urls": [new.url]})
        assert old.url not in text_of(router.url + "/metrics")
        assert call(new, "GET", "/workers")[0] == 404


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ((), 403),
        (("--api-key", "client"), 403),
        (("--api-key", "client", *ADMIN), 401),
        (("--api-key", "other", "client", "--admin-api-key", "client"), 403),
    ],
)
def test_no_client_can_make_a_router_dial(keys, status):
    with Fleet() as fleet, socket.create_server(("127.0.0.1", 0)) as listener:
        listed = f"127.0.0.1:{listener.getsockname()[1]}"
        router = fleet.router("--worker", listed, *keys)
        url = f"http://127.0.0.1:{free_port()}"
        for method, path in [
            ("POST", "/workers"),
            ("POST", f"/add_worker?url={url}"),
            ("POST", f"/remove_worker?url={listed}"),
            ("DELETE", f"/workers/{listed}"),
        ]:
            assert call(router, method, path, {"url": url}, key="client")[0] == status
        [cell] = call(router, "GET", "/cluster", key="client")[1]["cells"]
        assert cell["url"] == f"http://{listed}" and cell["state"] != "draining"


def test_a_bad_change_is_refused_by_name():
    with Fleet() as fleet, socket.create_server(("127.0.0.1", 0)) as listener:
        listed = f"127.0.0.1:{listener.getsockname()[1]}"
        router = fleet.router("--worker", listed, *ADMIN)
        other = f"127.0.0.1:{free_port()}"
        for body, status, field, part in [
            ({"worker_type": "regular"}, 400, "url", "http://HOST:PORT"),
            ({"url": 7}, 400, "url", "7"),
            ({"url": f"https://{other}"}, 400, "url", "TLS"),
            ({"url": "127.0.0.1:0"}, 400, "url", "port"),
            ({"url": "a" * 400}, 400, "url", "300 bytes"),
            ({"url": other, "worker_type": "encode"}, 400, "worker_type", "prefill or decode"),
            ({"url": other, "api_key": "own"}, 400, "api_key", "--worker-api-key"),
            ({"url": other, "worker_type": "decode"}, 409, "url", "beside the worker"),
            ({"url": f"http://{listed}/"}, 409, "url", "already"),
        ]:
            got, error = call(router, "POST", "/workers", body)
            assert (got, error["param"]) == (status, field) and part in error["message"], error
        assert call(router, "POST", "/add_worker")[0] == 400
        assert call(router, "DELETE", f"/workers/{other}")[0] == 404
        stats = call(router, "GET", "/workers")[1]["stats"]
        assert stats == {"regular_count": 1, "prefill_count": 0, "decode_count": 0}
