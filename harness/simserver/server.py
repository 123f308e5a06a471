"""A simulated OpenAI server with stated factors. It speaks vLLM's dialect, so clients need nothing special."""

import asyncio
import hmac
import itertools
import os
import signal
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from aiohttp import HttpVersion11, web

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import Factors, StepTimer, front_end_s, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.harness.simserver.engine import PacedEngine
from roofcal.results.errors import InputError

HOST = "127.0.0.1"
MAX_CONTEXT_TOKENS = 131_072
MAX_BODY_BYTES = 16 * 2**20
_TOKEN_TEXT = " the"

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Message(msgspec.Struct):
    content: str | list[dict[str, Any]] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Body(msgspec.Struct):
    model: str | None = None
    prompt: str | list[int] = ""
    messages: list[_Message] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    def prompt_tokens(self) -> int:
        """There is no tokenizer: a word counts as a token."""
        if isinstance(self.prompt, list):
            return len(self.prompt)
        texts = [self.prompt]
        for message in self.messages:
            parts = message.content if isinstance(message.content, list) else [{"text": message.content or ""}]
            texts += [str(part.get("text", "")) for part in parts]
        return sum(len(text.split()) for text in texts)


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class _Reply:
    """Encodes one reply for either API."""

    def __init__(self, model: str, chat: bool, prompt_tokens: int, output_tokens: int) -> None:
        self.chat, self.prompt_tokens, self.output_tokens = chat, prompt_tokens, output_tokens
        self.head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def usage(self, tokens: int) -> dict[str, int]:
        total = self.prompt_tokens + tokens
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": tokens, "total_tokens": total}

    def whole(self) -> dict[str, Any]:
        text = _TOKEN_TEXT * self.output_tokens
        content = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        choice = {"index": 0, **content, "finish_reason": "length"}
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self.head, "object": kind, "choices": [choice], "usage": self.usage(self.output_tokens)}

    def token(self, number: int, with_usage: bool) -> bytes:
        content = {"delta": {"content": _TOKEN_TEXT}} if self.chat else {"text": _TOKEN_TEXT}
        choice = {"index": 0, **content, "finish_reason": "length" if number == self.output_tokens else None}
        return self.event([choice], self.usage(number) if with_usage else None)

    def event(self, choices: list[dict[str, Any]], usage: dict[str, int] | None) -> bytes:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return b"data: %b\n\n" % msgspec.json.encode({**self.head, "object": kind, "choices": choices, "usage": usage})


class SimulatedServer:
    """One replica. `timer` replaces the model's step time."""

    def __init__(
        self, deployment: Deployment, factors: Factors, *, api_key: str | None = None, timer: StepTimer | None = None
    ) -> None:
        self.deployment, self.factors, self.api_key = deployment, factors, api_key
        self.limits = limits(deployment)
        self.context_tokens = min(MAX_CONTEXT_TOKENS, self.limits.kv_tokens)
        self.engine = PacedEngine(self.limits, timer or step_timer(deployment, factors))

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._authorise], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/version", self._version)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        return app

    @web.middleware
    async def _authorise(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        if self.api_key and request.path.startswith("/v1/"):
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
                return _refusal(401, "Unauthorized")
        return await handler(request)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": version("roofcal")})

    async def _models(self, request: web.Request) -> web.Response:
        deployment = self.deployment
        entry = {
            "id": deployment.model.name,
            "object": "model",
            "owned_by": "roofcal",  # how a client knows to mark its results simulated
            "root": deployment.model.name,
            "max_model_len": self.context_tokens,
            "gpu": deployment.gpu.id,
            "dtype": deployment.dtype,
            "kv_dtype": deployment.kv_dtype,
            "tp": deployment.tp,
            "engine": deployment.engine,
            "max_batch": self.limits.max_batch,
            "max_step_tokens": self.limits.max_step_tokens,
            "kv_tokens": self.limits.kv_tokens,
            "chunked_prefill": self.limits.chunked_prefill,
        }
        return web.json_response({"object": "list", "data": [entry]})

    async def _metrics(self, request: web.Request) -> web.Response:
        scheduler = self.engine.scheduler
        values = {
            "num_requests_running": scheduler.running,
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": scheduler.held_tokens / self.limits.kv_tokens,
            "num_preemptions_total": scheduler.preemptions,
        }
        return web.Response(text="".join(f"vllm:{name} {value}\n" for name, value in values.items()))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = msgspec.json.decode(await request.read(), type=_Body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return _refusal(400, f"Bad request body: {error}")
        name = self.deployment.model.name
        if body.model not in (None, name):
            return _refusal(404, f"The model {body.model} does not exist. This server has {name}.")
        prompt_tokens, output_tokens = body.prompt_tokens(), body.max_completion_tokens or body.max_tokens or 16
        if not prompt_tokens:
            return _refusal(400, "The prompt is empty.")
        if prompt_tokens + output_tokens > self.context_tokens:
            asked = f"{prompt_tokens} in and {output_tokens} out"
            return _refusal(400, f"This model's maximum context length is {self.context_tokens} tokens, not {asked}.")
        reply = _Reply(name, "/chat/" in request.path, prompt_tokens, output_tokens)
        if delay_s := front_end_s(self.factors, prompt_tokens):
            await asyncio.sleep(delay_s)
        if body.stream:
            return await self._stream(request, reply, body.stream_options or _StreamOptions())
        await self.engine.generate(prompt_tokens, output_tokens, lambda: None)
        return web.json_response(reply.whole())

    async def _stream(self, request: web.Request, reply: _Reply, options: _StreamOptions) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        transport, numbers = request.transport, itertools.count(1)
        chunked = request.version >= HttpVersion11

        def send_token() -> None:
            # Straight to the socket: waking a task for each token would make a large batch outlast its step.
            event = reply.token(next(numbers), options.continuous_usage_stats)
            if transport and not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(event), event) if chunked else event)

        with suppress(ConnectionError):  # the client hung up, which ends its request
            await response.prepare(request)
            await self.engine.generate(reply.prompt_tokens, reply.output_tokens, send_token)
            usage = reply.event([], reply.usage(reply.output_tokens)) if options.include_usage else b""
            await response.write_eof(usage + b"data: [DONE]\n\n")
        return response


async def serve_until_stopped(server: SimulatedServer, port: int, on_ready: Callable[[str], None]) -> None:
    """Port 0 takes any free one; `on_ready` gets the URL."""
    runner = web.AppRunner(server.app(), access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    stepping = asyncio.create_task(server.engine.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stepping.cancel)
    try:
        try:
            await web.TCPSite(runner, HOST, port, backlog=4096).start()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise InputError(f"cannot listen on port {port}: {reason}. Choose another with --port.") from error
        on_ready(f"http://{HOST}:{runner.addresses[0][1]}")
        await asyncio.wait([stepping])
        if not stepping.cancelled():
            stepping.result()
    finally:
        stepping.cancel()
        await runner.cleanup()
