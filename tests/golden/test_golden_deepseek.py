"""DeepSeek V4 over eight ranks on pypto-lib's golden functions, which get the tensors that the workers pack."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import golden
from support.bundles import make_bundle
from support.deepseek import DP_RANKS, W8A8_EXPECTED, mtp
from support.golden import beyond, compare, request
from support.golden_runs import chunks, compare_drafts, of_program, verified_drafts, with_logprobs
from support.harness import COMPLETIONS, Server, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

# The case of 700 tokens would only take longer. The longest comes first, so that DP rank 0 caches it.
CASES = [case for case in json.loads(W8A8_EXPECTED.read_text())["cases"] if len(case["prompt_ids"]) <= 300]
CASES.sort(key=lambda case: -len(case["prompt_ids"]))
LONGEST = CASES[0]["prompt_ids"]
RAW_TOKEN_CAP = 304
NEW_TOKENS = 10
# A request for log-probabilities does not use the fused program.
FUSABLE = {"logprobs": None}
# docs/testing.md has the measurements behind these.
LIMITS = {"median": 0.06, "p90": 0.22, "worst_request": 0.1, "gap": 0.5, "other_tokens": 0.1}
DRAFT_LIMITS = {"median": 0.04, "p90": 0.15, "other_drafts": 0.1}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, deepseek_w8a8):
    golden.require_checkout()
    return make_bundle(tmp_path_factory.mktemp("golden"), deepseek_w8a8, RAW_TOKEN_CAP=RAW_TOKEN_CAP)


@pytest.fixture(scope="module")
def cpu(bundle, deepseek_w8a8):
    with Server("--dtype", "float32", model=deepseek_w8a8) as server:
        yield server


def serve(bundle, model, *args):
    return golden.serve(bundle, model, *DP_RANKS, "--max-model-len", 512, "--num-kv-blocks", 16, *args)


def assert_matches(oracle, cpu, requests):
    choices, runs = oracle.answer(requests)
    assert not beyond(compare(cpu, requests, with_logprobs(requests, choices, runs)), LIMITS)
    return choices, runs


def assert_cases_match(oracle, cpu, new_tokens=NEW_TOKENS, **fields):
    """Runs the fixture's prompts at once, on all ranks but one. Three are far past 4 * index_topk tokens."""
    choices, runs = assert_matches(oracle, cpu, [request(case["prompt_ids"], new_tokens, **fields) for case in CASES])
    assert any(start % 4 and start // 128 < (start + count - 1) // 128 for start, count in chunks(runs))
    assert max(start + count for start, count in chunks(runs)) <= RAW_TOKEN_CAP < len(LONGEST) + new_tokens - 1
    return choices, runs


def assert_prefix_hit_changes_nothing(oracle, choices, runs):
    """Repeats the longest case, whose first `choices` and `runs` are given."""
    (again,), hit = oracle.answer([request(LONGEST, 6)])
    assert chunks(hit)[0][0] == 256
    for top, first in zip(again["logprobs"]["top_logprobs"], choices[0]["logprobs"]["top_logprobs"], strict=False):
        assert top == pytest.approx(first, abs=1e-4)
    drafts, logprobs = verified_drafts(hit)[row := (len(LONGEST), again["token_ids"][0])]
    first_drafts, first_logprobs = verified_drafts(runs)[row]
    assert drafts == first_drafts and logprobs == pytest.approx(first_logprobs, abs=1e-4)


def continued(case, step):
    """Returns the case whose prompt goes on with this many of its greedy tokens."""
    drafts = case["mtp"]["draft_ids"][step:]
    chain = drafts[:1] if step else case["mtp"]["first_chain"]
    return {
        "prompt_ids": case["prompt_ids"] + case["greedy_ids"][:step],
        "greedy_ids": case["greedy_ids"][step:],
        "mtp": case["mtp"] | {"draft_ids": drafts, "first_chain": chain},
    }


def assert_crowded_ranks_match(oracle, cpu, program, rows, tokens_per_row, **fields):
    """Gives each rank this many short requests, which `program` must decode together."""
    cases = [continued(case, step) for step in range(16) for case in CASES[-2:]][: 8 * rows]
    choices, runs = assert_matches(oracle, cpu, [request(case["prompt_ids"], 7, **fields) for case in cases])
    # One request's first draft row has the position and token of another's deeper one, so only the ids can be compared.
    assert compare_drafts(cases, choices, runs)["other_drafts"] <= DRAFT_LIMITS["other_drafts"]
    assert any(rows * tokens_per_row in run["num_tokens_per_owner"][0] for run in of_program(runs, program))


class TestNoDrafts:
    @pytest.fixture(scope="class")
    @classmethod
    def oracle(cls, bundle, deepseek_w8a8):
        # A chunk of 150 tokens takes two tiles.
        with serve(bundle, deepseek_w8a8, "--max-num-batched-tokens", 150) as running:
            yield running

    def test_tokens_match_the_cpu_back_end(self, oracle, cpu):
        assert_prefix_hit_changes_nothing(oracle, *assert_cases_match(oracle, cpu))

    @pytest.mark.parametrize(("fault", "length"), [("transposed_weight", 20), ("swapped_pages", 127)])
    def test_a_fault_in_packing_shows(self, oracle, cpu, fault, length):
        requests = [request(LONGEST[:length], 5)]
        choices, _ = oracle.answer(requests, fault)
        assert {"median", "p90"} <= beyond(compare(cpu, requests, choices), LIMITS)


class TestOneDraft:
    @pytest.fixture(scope="class")
    @classmethod
    def oracle(cls, bundle, deepseek_w8a8):
        with serve(bundle, deepseek_w8a8, "--max-num-batched-tokens", 101, *mtp(1)) as running:
            yield running

    def test_greedy_requests_match_on_the_fused_program(self, oracle, cpu):
        choices, runs = assert_cases_match(oracle, cpu, **FUSABLE)
        assert not beyond(compare_drafts(CASES, choices, runs), DRAFT_LIMITS)
        accepted = oracle.server.total("spec_decode_num_accepted_tokens")
        assert of_program(runs, "l2_decode_fwd_mtp") and 0 < accepted < oracle.server.total("spec_decode_num_drafts")
        assert_prefix_hit_changes_nothing(oracle, choices, runs)

    def test_requests_share_a_rank_on_the_fused_program(self, oracle, cpu):
        assert_crowded_ranks_match(oracle, cpu, "l2_decode_fwd_mtp", rows=2, tokens_per_row=2, **FUSABLE)

    def test_sampled_requests_match_on_the_unfused_programs(self, oracle, cpu):
        # At this temperature the tokens are still the reference's.
        cases = CASES[-4:]
        requests = [request(case["prompt_ids"], NEW_TOKENS, temperature=0.01, seed=0) for case in cases]
        choices, runs = assert_matches(oracle, cpu, requests)
        assert not beyond(compare_drafts(cases, choices, runs), DRAFT_LIMITS)
        assert of_program(runs, "l2_decode_mtp") and not of_program(runs, "l2_decode_fwd_mtp")

    @pytest.mark.parametrize("fault", ["swapped_draft_norms", "swapped_draft_input_norms"])
    def test_swapped_draft_norms_show_only_in_the_drafts(self, oracle, cpu, fault):
        requests = [request(case["prompt_ids"], 7, **FUSABLE) for case in CASES[-3:]]
        choices, runs = oracle.answer(requests, fault)
        assert not beyond(compare(cpu, requests, with_logprobs(requests, choices, runs)), LIMITS)
        assert {"median", "p90"} <= beyond(compare_drafts(CASES[-3:], choices, runs), DRAFT_LIMITS)


class TestThreeDrafts:
    @pytest.fixture(scope="class")
    @classmethod
    def oracle(cls, bundle, deepseek_w8a8):
        with serve(bundle, deepseek_w8a8, "--max-num-batched-tokens", 101, *mtp(3)) as running:
            yield running

    def test_tokens_and_drafts_match(self, oracle, cpu):
        # Fewer rows start a chain here than with one draft, and a 90th percentile of two dozen is the second worst.
        choices, runs = assert_cases_match(oracle, cpu, 2 * NEW_TOKENS)
        assert not beyond(compare_drafts(CASES, choices, runs), DRAFT_LIMITS)
        assert_prefix_hit_changes_nothing(oracle, choices, runs)

    def test_full_ranks_match(self, oracle, cpu):
        assert_crowded_ranks_match(oracle, cpu, "l2_decode_fwd", rows=4, tokens_per_row=4)

    def test_the_correction_of_the_indexer_matters_only_past_index_topk(self, oracle):
        requests = [request(LONGEST[:40], 6), request(LONGEST[:250], 6)]
        corrected, uncorrected = (
            [choice["logprobs"]["token_logprobs"] for choice in oracle.answer(requests, fault)[0]]
            for fault in (None, "uncorrected_indexer")
        )
        assert uncorrected[0] == pytest.approx(corrected[0], abs=0.01)
        assert uncorrected[1] != pytest.approx(corrected[1], abs=0.01)


def test_a_replay_passes_the_cap_of_prefill_in_decode(tmp_path, deepseek_w8a8, cpu):
    case = CASES[-1]
    asked = request(case["prompt_ids"], 24)
    bundle = make_bundle(tmp_path, deepseek_w8a8, RAW_TOKEN_CAP=8)
    with serve(bundle, deepseek_w8a8, "--max-num-batched-tokens", 101, *mtp(3)) as oracle, ThreadPoolExecutor() as pool:
        oracle.server.error(COMPLETIONS, request(LONGEST[:9], 1))
        answer = pool.submit(oracle.server.complete, **asked)
        wait_for(lambda: oracle.server.total("generation_tokens") > 9, "tokens past the cap")
        oracle.server.kill_and_wait(0)
        replayed = int(oracle.server.total("generation_tokens"))
        choice = answer.result()
        runs = oracle.runs()
    assert chunks(runs)[-1] == (0, 8)
    assert not beyond(compare(cpu, [asked], [choice]), LIMITS)
    rest = {"token_ids": choice["token_ids"][replayed:]}
    assert not beyond(compare_drafts([continued(case, replayed)], [rest], runs), DRAFT_LIMITS)
