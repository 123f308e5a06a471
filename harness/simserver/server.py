"""A simulated OpenAI-compatible server with stated factors, which answers as its engine does."""

import asyncio
import hmac
import os
import signal
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from aiohttp import HttpVersion11, web

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.prefix_cache import Sharing
from roofcal.calibration.model.scheduler import Request
from roofcal.calibration.model.speculation import acceptance_length, draft_steps
from roofcal.calibration.model.step import Factors, StepTimer, front_end_s, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.pools import PREFILL_SIZES, prefill_pool
from roofcal.harness.simserver.dialects import DIALECTS, EngineApi, Served
from roofcal.harness.simserver.engine import PacedEngine
from roofcal.harness.simserver.pools import PacedPools
from roofcal.harness.simserver.prompts import TOKEN_TEXT, sharing_of
from roofcal.results.errors import InputError

HOST = "127.0.0.1"
MAX_CONTEXT_TOKENS = 131_072
MAX_BODY_BYTES = 16 * 2**20

_LISTED = ("dtype", "kv_dtype", "tp", "ep", "attention_dp", "pp", "engine", "draft_method")  # in /v1/models
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Message(msgspec.Struct):
    content: str | list[dict[str, Any]] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Body(msgspec.Struct):
    model: str | None = None
    prompt: str | list[int] = ""
    messages: list[_Message] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    cache_salt: str | None = None

    def tokens(self) -> Sequence[str | int]:
        """The prompt's token ids, or its words."""
        if isinstance(self.prompt, list):
            return self.prompt
        texts = [self.prompt]
        for message in self.messages:
            parts = message.content if isinstance(message.content, list) else [{"text": message.content or ""}]
            texts += [str(part.get("text", "")) for part in parts]
        return [word for text in texts for word in text.split()]


class _Reply:
    """Encodes one reply for either API."""

    def __init__(self, model: str, chat: bool, request: Request) -> None:
        self.chat, self.request, self.output_tokens, self._sent = chat, request, request.output_tokens, 0
        self.head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def usage(self, tokens: int) -> dict[str, Any]:
        prompt = self.request.prompt_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
        return usage | {"prompt_tokens_details": {"cached_tokens": self.request.cached}}

    def whole(self) -> dict[str, Any]:
        text = TOKEN_TEXT * self.output_tokens
        content = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        choice = {"index": 0, **content, "finish_reason": "length"}
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self.head, "object": kind, "choices": [choice], "usage": self.usage(self.output_tokens)}

    def chunk(self, number: int, with_usage: bool) -> bytes:
        """Encode the tokens since the last chunk, up to this one."""
        text, self._sent = TOKEN_TEXT * (number - self._sent), number
        content = {"delta": {"content": text}} if self.chat else {"text": text}
        choice = {"index": 0, **content, "finish_reason": "length" if number == self.output_tokens else None}
        return self.event([choice], self.usage(number) if with_usage else None)

    def event(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> bytes:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return b"data: %b\n\n" % msgspec.json.encode({**self.head, "object": kind, "choices": choices, "usage": usage})


class SimulatedServer:
    """One replica. `timer` replaces the model's step time."""

    def __init__(
        self, deployment: Deployment, factors: Factors, *, api_key: str | None = None, timer: StepTimer | None = None
    ) -> None:
        self.deployment, self.factors, self.api_key = deployment, factors, api_key
        self.limits = limits(deployment)
        self.context_tokens = min(MAX_CONTEXT_TOKENS, self.limits.kv_tokens, limits(prefill_pool(deployment)).kv_tokens)
        self.served = Served(
            deployment, self.limits, self.context_tokens, deployment.engine_version or version("roofcal")
        )
        engine = engine_of(deployment.engine)
        self.metrics, self.dialect = engine.metrics, DIALECTS.get(engine.id, EngineApi())
        self.pages = {"/version": lambda served: {"version": served.version}, **self.dialect.pages}
        gained = acceptance_length(deployment, factors)
        timer = timer or step_timer(deployment, factors)
        self.engine = (
            PacedPools(deployment, factors, timer)
            if deployment.prefill_workers
            else PacedEngine(self.limits, timer, acceptance_length=gained)
        )

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._authorise], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        for route in {"/metrics", self.metrics.route}:
            app.router.add_get(route, self._metrics)
        for route in self.pages:
            app.router.add_get(route, self._page)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        return app

    @web.middleware
    async def _authorise(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        if self.api_key and request.path.startswith("/v1/"):
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
                return self._refusal(401, "Unauthorized")
        return await handler(request)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _page(self, request: web.Request) -> web.Response:
        return web.json_response(self.pages[request.path](self.served))

    def _refusal(self, status: int, message: str) -> web.Response:
        error = {"message": message, "code": status}
        return web.json_response(
            {"object": "error"} | error if self.dialect.flat_errors else {"error": error}, status=status
        )

    async def _models(self, request: web.Request) -> web.Response:
        deployment = self.deployment
        entry = {
            "id": deployment.model.name,
            "object": "model",
            "owned_by": "roofcal",  # how a client knows to mark its results simulated
            "root": deployment.model.name,
            "max_model_len": self.context_tokens,
            "gpu": deployment.gpu.id,
            "max_batch": self.limits.max_batch,
            "max_step_tokens": self.limits.max_step_tokens // deployment.pp,
            "kv_tokens": self.limits.kv_tokens,
            "chunked_prefill": self.limits.chunked_prefill,
            "prefix_caching": self.limits.prefix_caching,
            "draft_tokens": self.limits.draft_tokens,
            "draft_steps": draft_steps(deployment),
        }
        entry |= {name: getattr(deployment, name) for name in _LISTED}
        if deployment.prefill_workers:
            entry |= {name: getattr(deployment, name) for name in ("prefill_workers", *PREFILL_SIZES)}
            entry["workers"] = deployment.decode_workers
        return web.json_response({"object": "list", "data": [entry]})

    async def _metrics(self, request: web.Request) -> web.Response:
        gauges = self.engine.counters.series(self.metrics) | self.dialect.setting_gauges(self.served)
        return web.Response(text="".join(f"{name} {value}\n" for name, value in gauges.items()))

    def _bad_request(self, fields: dict[str, Any], body: _Body, prompt_tokens: int, output_tokens: int) -> str | None:
        """Say why the request gets a 400, or None if it is accepted."""
        if known := self.dialect.known_fields:
            if extra := fields.keys() - known:
                return f"Extra inputs are not permitted: {min(extra)[:100]}"
            if body.stream_options and not body.stream:
                return "stream_options can only be set if stream is true."
        if not prompt_tokens:
            return "The prompt is empty."
        if refusal := self.dialect.prompt_refusal(self.served, prompt_tokens):
            return refusal
        if prompt_tokens + output_tokens > self.context_tokens:
            asked = f"{prompt_tokens} in and {output_tokens} out"
            return f"This model's maximum context length is {self.context_tokens} tokens, not {asked}."
        return None

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        try:
            text = await request.read()
            body, fields = msgspec.json.decode(text, type=_Body), msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return self._refusal(400, f"Bad request body: {error}")
        name = self.deployment.model.name
        if self.dialect.checks_model and body.model not in (None, name):
            return self._refusal(404, f"The model {body.model} does not exist. This server has {name}.")
        prompt, output_tokens = body.tokens(), body.max_completion_tokens or body.max_tokens or 16
        prompt_tokens = len(prompt)
        if reason := self._bad_request(fields, body, prompt_tokens, output_tokens):
            return self._refusal(400, reason)
        shared = sharing_of(prompt, output_tokens, body.cache_salt) if self.limits.prefix_caching else Sharing()
        reply = _Reply(name, "/chat/" in request.path, Request(prompt_tokens, output_tokens, sharing=shared))
        if delay_s := front_end_s(self.factors, prompt_tokens):
            await asyncio.sleep(delay_s)
        if body.stream:
            return await self._stream(request, reply, body.stream_options or _StreamOptions(False, False))
        await self.engine.generate(reply.request, lambda tokens: None)
        return web.json_response(reply.whole())

    async def _stream(self, request: web.Request, reply: _Reply, options: _StreamOptions) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        transport = request.transport
        asked = (options.include_usage, options.continuous_usage_stats)
        final_usage, running_usage = (self.dialect.usage_by_default if flag is None else flag for flag in asked)
        chunked = request.version >= HttpVersion11

        def send_tokens(number: int) -> None:
            # Straight to the socket: waking a task for each token would make a large batch outlast its step.
            event = reply.chunk(number, running_usage)
            if transport and not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(event), event) if chunked else event)

        with suppress(ConnectionError):  # the client hung up, which ends its request
            await response.prepare(request)
            await self.engine.generate(reply.request, send_tokens)
            usage = reply.event([], reply.usage(reply.output_tokens)) if final_usage else b""
            await response.write_eof(usage + b"data: [DONE]\n\n")
        return response


async def serve_until_stopped(server: SimulatedServer, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. Port 0 takes any free one, and `on_ready` gets the URL."""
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
