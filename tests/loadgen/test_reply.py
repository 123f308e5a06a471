"""The faults that load generators have had with streams, on a clock that the test sets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.loadgen.client.reply import MAX_EVENT_BYTES, Reply, body_message
from roofcal.loadgen.client.tokens import FINISH, attribute
from roofcal.results.schema.requests import Outcome
from tests.fake_server import DONE, delta, event, text, usage


def read(*pieces, status=200):
    """A piece is bytes, or (milliseconds, bytes)."""
    reply = Reply(16)
    reply.begin(status)
    for piece in pieces:
        reply.now, data = piece if isinstance(piece, tuple) else (reply.now, piece)
        reply.feed(data)
    reply.end()
    return reply


def chunks(reply):
    assert not reply.error, reply.message
    return list(zip(*reply.chunks(), strict=True))


def counted(piece, so_far, finish=None):
    return text(piece, finish, usage={"prompt_tokens": 5, "completion_tokens": so_far})


@pytest.mark.parametrize("opening", [{"content": ""}, {"content": None}, {}], ids=["vllm", "llamacpp", "trtllm"])
def test_a_role_chunk_is_not_the_first_token(opening):
    reply = read((0, delta(role="assistant", **opening)), (200, delta("stop", content="Hi")), usage(1), DONE)
    assert chunks(reply) == [(200, 1)]


@pytest.mark.parametrize(
    "first", [{"reasoning": "Hm"}, {"reasoning_content": "Hm"}, {"tool_calls": [{"index": 0, "function": {}}]}]
)
def test_reasoning_and_tool_calls_are_output(first):
    reply = read((50, delta(role="assistant", **first)), (500, delta("stop", content="Yes")), usage(2), DONE)
    assert chunks(reply) == [(50, 1), (500, 1)]


def test_the_answer_is_kept_on_request_without_its_reasoning():
    reply = Reply(16)
    reply.text = []
    reply.begin(200)
    reply.feed(delta(role="assistant", content="") + delta(reasoning="Hm") + delta(content="Ye") + delta(content="s"))
    assert reply.text == ["Ye", "s"]


def test_a_running_count_gives_each_chunk_its_tokens():
    reply = read((0, counted("a", 1)), (50, counted("b", 6)), (60, counted("c", 7, "length")), usage(7), DONE)
    assert chunks(reply) == [(0, 1), (50, 5), (60, 1)]


def test_a_running_count_holds_where_the_finish_chunk_has_none():
    pieces = (200, counted("a", 1)), (520, counted("b", 17)), (800, counted("c", 31)), (801, text("", "length"))
    assert chunks(read(*pieces, usage(31), DONE)) == [(200, 1), (520, 16), (800, 14)]
    assert chunks(read(*pieces, usage(32), DONE))[-2:] == [(800, 14), (801, 1)]


def test_tool_calls_share_the_total_by_the_length_of_their_arguments():
    call = delta(tool_calls=[{"index": 0, "function": {"arguments": "x" * 60}}])
    reply = read((200, delta(content="\n\n")), (500, call), (800, call), delta("tool_calls"), usage(31), DONE)
    assert chunks(reply) == [(200, 1), (500, 15), (800, 15)]


VISIBLE = [(1000 + 20 * k, delta(content=" the")) for k in range(5)]


def test_hidden_reasoning_came_before_the_first_chunk():
    reply = read(*VISIBLE, delta("stop"), usage(45, completion_tokens_details={"reasoning_tokens": 40}), DONE)
    assert chunks(reply) == [(1000, 41), (1020, 1), (1040, 1), (1060, 1), (1080, 1)]
    assert (reply.hidden_reasoning_tokens, reply.unstreamed_tokens) == (40, 0)


@pytest.mark.parametrize("first", [delta(reasoning=" hmm"), delta(content=" hmm")], ids=["as-reasoning", "as-content"])
def test_reasoning_that_was_streamed_is_not_hidden(first):
    reply = read(first, first, *VISIBLE, usage(7, completion_tokens_details={"reasoning_tokens": 2}), DONE)
    assert (reply.hidden_reasoning_tokens, len(chunks(reply))) == (0, 7)


def test_a_count_that_the_text_cannot_hold_is_unstreamed_and_merged_chunks_are_not():
    assert read(*VISIBLE, usage(45), DONE).unstreamed_tokens == 40
    for merged in " the" * 9, "你好世界你好世界你":
        assert read(*[delta(content=merged)] * 5, usage(45), DONE).unstreamed_tokens == 0


def test_merged_chunks_without_a_running_count_share_the_total_by_their_text():
    even = read(*((40 * k, text(" the" * 4)) for k in range(3)), (500, text("", "length")), usage(12), DONE)
    assert chunks(even) == [(0, 4), (40, 4), (80, 4)]
    uneven = read((0, text(" the")), (50, text(" the" * 5)), (60, text(" the", "length")), usage(7), DONE)
    assert chunks(uneven) == [(0, 1), (50, 5), (60, 1)]


@pytest.mark.parametrize("running", [True, False])
def test_tokens_without_text_count_and_the_first_is_timed(running):
    pieces = [counted(piece, k + 1) if running else text(piece) for k, piece in enumerate(["", "\n", ""])]
    last = counted("", 4, "length") if running else text("", "length")
    assert chunks(read(*zip((10, 20, 30, 40), [*pieces, last], strict=True), usage(4), DONE)) == [
        (10, 1),
        (20, 1),
        (30, 1),
        (40, 1),
    ]


def test_an_empty_chunk_that_the_count_does_not_need_is_no_token():
    reply = read((0, text("")), (200, text("a")), (210, text("b")), (300, text("", "stop")), usage(2), DONE)
    assert chunks(reply) == [(200, 1), (210, 1)]


def test_a_constant_usage_on_every_chunk_is_not_a_running_count():
    reply = read((0, counted("a", 3)), (10, counted("b", 3)), (20, counted("c", 3, "length")), DONE)
    assert chunks(reply) == [(0, 1), (10, 1), (20, 1)]


def test_without_usage_each_chunk_is_one_token():
    assert len(chunks(read(*[text("some long words")] * 10, text("", "stop"), DONE))) == 10


def test_a_chunk_without_choices_or_usage_keeps_the_usage_before_it():
    reply = read(
        text("a", "stop"), usage(1, 9, prompt_tokens_details={"cached_tokens": 4}), event({"choices": []}), DONE
    )
    assert (reply.usage.prompt_tokens, reply.cached_tokens) == (9, 4)


STREAM = (
    b": ping\n\n" + delta(role="assistant") + delta(content="你好 ") + delta("stop", content=' "a"') + usage(2) + DONE
)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_every_split_point_and_line_ending_gives_the_same_reply(ending):
    stream = STREAM.replace(b"\n", ending)
    splits = [(stream[:cut], stream[cut:]) for cut in range(len(stream))]
    for pieces in [*splits, [bytes([byte]) for byte in stream]]:
        reply = read(*pieces)
        assert (chunks(reply), list(reply.sizes), reply.done) == ([(0, 1), (0, 1)], [7, 4], True)


@pytest.mark.parametrize(
    "stream",
    [
        pytest.param(text("a", "stop").replace(b"}\n", b"} \n") + DONE + DONE, id="trailing-space-and-two-dones"),
        pytest.param(b"\xef\xbb\xbf" + text("a", "stop").replace(b"data: ", b"data:"), id="bom-no-space-no-done"),
        pytest.param(b'event: message\nid: 1\ndata: {"choices":\ndata: [{"text":"a"}]}\n\n' + DONE, id="two-lines"),
        pytest.param(text("a", "stop").replace(b'"a"', b'"\xe4\xbd"') + DONE, id="half-a-character"),
        pytest.param(text("a", "stop").replace(b'"a"', b'"\\ud83d"') + DONE, id="half-a-surrogate-pair"),
        pytest.param(text("a", "stop", error=None) + b"data: [DONE]", id="null-error-and-no-last-newline"),
    ],
)
def test_unusual_but_sound_streams_succeed(stream):
    assert chunks(read(stream)) == [(0, 1)]


@pytest.mark.parametrize(
    ("pieces", "error", "words"),
    [
        ([text("a"), event({"error": {"message": "out of memory"}}), DONE], Outcome.STREAM_ERROR, "out of memory"),
        ([event({"error": "dead"}), DONE, DONE], Outcome.STREAM_ERROR, "dead"),
        ([event({"object": "error", "message": "flat"})], Outcome.STREAM_ERROR, "flat"),
        ([b'event: error\ndata: {"message":"named"}\n\n'], Outcome.STREAM_ERROR, "named"),
        ([b'error: {"code":500,"message":"old"}\n\n'], Outcome.STREAM_ERROR, "old"),
        ([b'{"error": {"message": "no stream"}}'], Outcome.STREAM_ERROR, "no stream"),
        ([text("a", "abort"), DONE], Outcome.STREAM_ERROR, "abort"),
        ([text("a"), b'data: {"choi\n\n', text("b", "stop"), DONE], Outcome.MALFORMED, "JSON"),
        ([b"data: [1]\n\n"], Outcome.MALFORMED, "JSON"),
        ([b"data: " + b"[" * 100_000 + b"\n\n"], Outcome.MALFORMED, "JSON"),
        ([text("a", "stop"), usage(10**12), DONE], Outcome.MALFORMED, "impossible"),
        ([b'{"choices":[{"text":"a","finish_reason":"stop"}]}'], Outcome.MALFORMED, "not a stream"),
        ([b"<html>\n<p>Log in</p>\n</html>"], Outcome.MALFORMED, "not a stream"),
        ([text("a"), text("b")], Outcome.TRUNCATED, "neither"),
        ([], Outcome.TRUNCATED, "neither"),
        ([b"data: ", *[b"x" * (MAX_EVENT_BYTES // 4)] * 5], Outcome.TOO_LARGE, "4 MiB"),
        ([text("a")] * 1100, Outcome.TOO_LARGE, "1,000"),
        ([b":\n\n"] * 30_000, Outcome.TOO_LARGE, "1,000"),
    ],
)
def test_faults_inside_a_200_fail_with_their_kind(pieces, error, words):
    reply = read(*pieces)
    assert reply.error == error
    assert words in reply.message


@pytest.mark.parametrize(
    "body",
    [
        b'{"error":{"message":"bad"}}',
        b'{"error":"bad"}',
        b'{"object":"error","message":"bad"}',
        b'{"detail":"bad"}',
        b'{"detail":[{"msg":"bad","input":"the prompt"}]}',
        b"bad\n",
    ],
)
def test_every_shape_of_error_gives_its_words(body):
    assert body_message(body) == "bad"
    reply = read(body[:5], body[5:], status=400)
    assert (reply.error, reply.message) == (Outcome.HTTP, "bad")


@given(st.lists(st.sampled_from([b"data: ", b"\n", b"\r", b"{", b"}", b'"choices":', b"[", b"]", b"1", b"\xff", DONE])))
def test_no_bytes_raise(pieces):
    reply = read(*pieces)
    assert reply.error or reply.done


@given(st.lists(st.integers(FINISH, 30), min_size=1, max_size=30), st.integers(1, 200))
def test_the_tokens_of_the_chunks_add_up_to_the_servers_count(sizes, total):
    places, tokens = attribute(sizes, [], total)
    assert sum(tokens) == total
    assert min(tokens) >= 1
    assert places == sorted(set(places))
    assert len(places) == len(tokens)


@pytest.mark.parametrize("opening", [{"content": " "}, {"tool_calls": [{"index": 0}]}])
@pytest.mark.parametrize(("total", "times"), [(2, [200, 220]), (3, [1, 200, 220])])
def test_a_blank_opening_is_a_token_only_if_the_usage_counts_it(opening, total, times):
    pieces = (1, delta(role="assistant", **opening)), (200, delta(content="a")), (220, delta(content="b"))
    assert chunks(read(*pieces, usage(total), DONE)) == [(at, 1) for at in times]
