"""lm-eval scores a model the same through the server as through transformers."""

import json
import statistics
import subprocess
import sys

from support.harness import COMPLETIONS, FIXTURES, SMOLLM2

QUESTIONS = [
    ("What is the capital of France?", "Paris", "Lima", "the city of Oslo"),
    ("How many legs has a spider?", "eight", "two", "one hundred and six"),
    ("What do bees make?", "honey", "steel", "long wooden boats"),
    ("Which planet do we live on?", "Earth", "Neptune", "the Moon"),
    ("What is frozen water called?", "ice", "sand", "café crème"),
    ("中国的首都是哪里？", "北京", "巴黎", "😀"),
    ("What is 2 + 2?", "4", "22", "3.14159"),
    ("Which animal says moo?", "a cow", "a cat", "an old owl"),
]


def evaluate(folder, backend, arguments):
    """Returns the log-likelihood of every answer to every question."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", "quiz", "--num_fewshot", "2", "--batch_size", "4"]
    subprocess.run([*command, "--log_samples", "--output_path", folder / backend], check=True)
    (samples,) = (folder / backend).rglob("samples_*.jsonl")
    return [
        float(score) for line in samples.read_text().splitlines() for score, _ in json.loads(line)["filtered_resps"]
    ]


def test_log_likelihoods_match_those_of_transformers(smollm2, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    lines = [json.dumps({"question": question, "answers": answers}) for question, *answers in QUESTIONS]
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    served = f"model={SMOLLM2.split('/')[1]},tokenizer={SMOLLM2},base_url={smollm2.url}{COMPLETIONS}"
    ours = evaluate(tmp_path, "local-completions", served)
    theirs = evaluate(tmp_path, "hf", f"pretrained={SMOLLM2},dtype=float32")

    # The limits are for one token, though most answers sum several.
    limits = json.loads((FIXTURES / "smollm2-135m.expected.json").read_text())["tolerance"]["bfloat16"]
    errors = [abs(one - other) for one, other in zip(ours, theirs, strict=True)]
    median = statistics.median(errors)
    p90 = statistics.quantiles(errors, n=10)[-1]
    print(f"{len(errors)} answers: median error {median:.4f}, 90th percentile {p90:.4f}")
    assert len(errors) == 3 * len(QUESTIONS)
    assert median <= limits["median"] and p90 <= limits["p90"]
