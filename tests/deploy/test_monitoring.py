"""The dashboard and the alerts, with a real Prometheus on a real server."""

import json
import re
import sys
import urllib.parse
import urllib.request

import pytest
from programs import BUILD, DEPLOY, ROOT, eventually, free_port, run, running

sys.path.insert(0, str(ROOT / "tests/server"))

from server_process import ServerProcess

PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
RULES = DEPLOY / "prometheus/alerts.yml"


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=60
    ) as reply:
        return reply.read().decode()


@pytest.fixture(scope="module")
def server():
    with ServerProcess(
        BUILD / "bin/qmm-server", "--backend=cpu", "--allow_shared_memory"
    ) as process:
        yield process


def make_traffic(server):
    address = f"--server={server.address}"
    load = ["--rpc=gemm,feed_forward", "--shape=2x128x128", "--warmup=0s", "--duration=1s"]
    run(BUILD / "bin/qmm-loadgen", address, "--transport=unary,channel", *load)
    assert run(BUILD / "bin/qmm", address, "rm", "absent", check=False).returncode != 0


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """The shipped configuration, with only the target's address and the interval changed."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    config = config.replace("qmm:9090", server.metrics_address).replace("alerts.yml", str(RULES))
    (folder / "config.yml").write_text(re.sub(r"interval: \d+s", "interval: 1s", config))
    address = f"127.0.0.1:{free_port()}"

    def api(path, **query):
        return json.loads(get(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(query)}"))[
            "data"
        ]

    def no_rates_yet():
        make_traffic(server)
        try:
            return not api("query", query='rate(qmm_requests_total{code!="OK"}[10m]) > 0')["result"]
        except OSError as error:
            return error

    flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
    with running(folder / "log", "prometheus", *flags, f"--web.listen-address={address}"):
        eventually(no_rates_yet)
        yield api


def numbers(prometheus, query):
    values = [series["value"][1] for series in prometheus("query", query=query)["result"]]
    return [value for value in values if value != "NaN"]


def queries(panel):
    return [
        target["expr"].replace("$instance", ".+").replace("$__rate_interval", "10m")
        for target in panel["targets"]
    ]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_dashboard_query_returns_data(prometheus, panel):
    for query in queries(panel):
        assert numbers(prometheus, query), query


def test_legends_name_only_the_rpcs_in_use_and_uploads_do_not_dwarf_latencies(prometheus):
    def rpcs(title):
        ((query,),) = (queries(panel) for panel in PANELS if panel["title"] == title)
        return {series["metric"]["rpc"] for series in prometheus("query", query=query)["result"]}

    assert {"ScaledGemm", "FeedForward", "DeleteWeights"} <= rpcs("Calls")
    assert "RunOp" not in rpcs("Calls")
    for quantile in ("Median", "p99"):
        assert rpcs(f"{quantile} latency of compute calls") == {"ScaledGemm", "FeedForward"}


def test_the_dashboard_shows_the_calls_on_channels(prometheus):
    (panel,) = (panel for panel in PANELS if panel["title"] == "Calls through channels")
    assert float(*numbers(prometheus, queries(panel)[0])) > 0


def test_the_dashboard_can_list_instances(prometheus):
    assert "label_values(qmm_build_info," in (DEPLOY / "grafana/dashboard.json").read_text()
    assert numbers(prometheus, "qmm_build_info") == ["1"]


def test_alerts_name_only_real_metrics(prometheus):
    (group,) = prometheus("rules")["groups"]
    assert len(group["rules"]) == RULES.read_text().count("- alert:")
    for rule in group["rules"]:
        # A status code has no series until a call ends with it.
        query = re.sub(r'\{code=~?"[^}]*\}', "", rule["query"])
        assert numbers(prometheus, re.sub(r" (>|==) [\d.]+$", "", query)), rule["name"]


def test_alerts_fire_for_trouble_only():
    run("promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yml")


def test_every_alert_is_documented():
    page = (ROOT / "docs/operations.md").read_text()
    assert [
        name for name in re.findall(r"alert: (\w+)", RULES.read_text()) if name not in page
    ] == []


def test_promtool_accepts_the_metrics_and_the_configuration(server):
    make_traffic(server)
    run("promtool", "check", "metrics", input=get(f"http://{server.metrics_address}/metrics"))
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_the_health_check_tells_ready_from_absent(server):
    run(DEPLOY / "healthcheck", server.metrics_address.rsplit(":", 1)[1])
    assert run(DEPLOY / "healthcheck", free_port(), check=False).returncode != 0
