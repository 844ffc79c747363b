"""The alerts and the dashboard in deploy/monitoring."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from support.harness import ROOT

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = ROOT / "deploy/monitoring/dashboard.json"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
PANELS = json.loads(DASHBOARD.read_text())["panels"]
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")

# Each series has a sample a minute for half an hour, written as START+STEP.
HEALTHY = {
    'up{job="pypto-serving"}': "1+0",
    'pypto:rank_serving{rank="0"}': "1+0",
    'pypto:engine_sleep_state{sleep_state="awake"}': "1+0",
    'pypto:rank_restarts_total{rank="0"}': "3+0",
    "pypto:num_requests_running{}": "8+0",
    "pypto:num_requests_waiting{}": "2+0",
    "pypto:generation_tokens_total{}": "0+600",
    "pypto:prefill_tokens_total{}": "9+0",
    'pypto:request_success_total{finished_reason="stop"}': "0+60",
    'pypto:request_success_total{finished_reason="error"}': "0+1",
    "pypto:num_preemptions_total{}": "0+1",
    'pypto:time_to_first_token_seconds_bucket{le="1.0"}': "0+60",
    'pypto:time_to_first_token_seconds_bucket{le="25.0"}': "0+61",
    'pypto:time_to_first_token_seconds_bucket{le="+Inf"}': "0+61",
}
TROUBLES = {
    "PyptoServerDown": {'up{job="pypto-serving"}': "0+0"},
    "PyptoRanksDown": {'pypto:rank_serving{rank="0"}': "0+0"},
    "PyptoRanksRestarting": {'pypto:rank_restarts_total{rank="0"}': "0+0.3"},
    "PyptoStalled": {"pypto:generation_tokens_total{}": "600+0"},
    "PyptoRequestsFailing": {'pypto:request_success_total{finished_reason="error"}': "0+10"},
    "PyptoQueueLong": {"pypto:num_requests_waiting{}": "20+0"},
    "PyptoCacheTooSmall": {"pypto:num_preemptions_total{}": "0+30"},
    "PyptoFirstTokenSlow": {'pypto:time_to_first_token_seconds_bucket{le="1.0"}': "0+5"},
}


def test_every_metric_and_label_that_is_named_exists(server):
    samples = server.samples()
    text = ALERTS.read_text() + DASHBOARD.read_text().replace('\\"', '"')
    named = set(re.findall(r"pypto:\w+", text))
    assert len(named) > 10 and named <= {sample.name for sample in samples}

    # Prometheus adds the labels `job` and `instance` itself.
    known = {"job", "instance"}.union(*(sample.labels for sample in samples))
    grouped = {label for labels in re.findall(r"by \((.*?)\)", text) for label in labels.split(", ")}
    assert grouped | set(re.findall(r'(\w+)=~?"', text)) <= known
    for name, label, value in re.findall(r'(pypto:\w+)\{(\w+)="(.*?)"', text):
        assert any(sample.name == name and sample.labels[label] == value for sample in samples)


@needs_promtool
def test_each_alert_fires_in_its_trouble_and_only_then(tmp_path):
    def case(changes, firing):
        series = [{"series": name, "values": f"{values}x30"} for name, values in (HEALTHY | changes).items()]
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "25m"}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check | {"exp_samples": expected}]}

    assert TROUBLES.keys() == RULES.keys()
    cases = [case({}, []), *(case(changes, [name]) for name, changes in TROUBLES.items())]
    down = 'pypto:rank_serving{rank="0"}'
    awake = 'pypto:engine_sleep_state{sleep_state="awake"}'
    cases += [case({down: "0+0", awake: "0+0"}, []), case({down: "0x9 stale 0x9 stale 0+0"}, ["PyptoRanksDown"])]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yaml"], check=True)


@needs_promtool
def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "queries.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", ALERTS, tmp_path / "queries.yaml"], check=True)
