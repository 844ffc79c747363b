"""Captured decode steps under DP attention, when the ranks' loads differ widely."""

from support import families, standin
from support.workloads import answer


def test_an_idle_rank_pads_its_step_to_a_large_batch(tmp_path):
    """The choices of one prompt stay on one rank. The stand-in faults if two padding rows share a cache slot."""
    model = families.checkpoint(tmp_path, "moe-wide-heads")
    flags = ["--dp", 2, "--ep", 2, "--npu-graphs", "--max-num-seqs", 20, "--max-model-len", 128]
    with standin.server(*flags, model=model) as server:
        choices = answer(server, "", families.PROMPT[:3], n=20, max_tokens=6, temperature=1, top_k=1)
        generated = [server.metric("generation_tokens_total", engine=engine) for engine in "01"]
        assert sorted(generated) == [0, 120]
        (alone,) = answer(server, "", families.PROMPT[:3], max_tokens=6)
        assert all(choice["token_ids"] == alone["token_ids"] for choice in choices)
        assert not any(rank["restarts"] for rank in server.ranks())
