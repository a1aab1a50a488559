"""`lt-serve`."""

import socket
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from ltserve.cli import command
from ltserve.engine import builds
from ltserve.engine.engine import Engine
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import EngineOptions, ServerOptions, Speculation

_ENGINE, _SERVER = EngineOptions(), ServerOptions()


def _size(text: str) -> int:
    try:
        if size := int(TypeAdapter(ByteSize).validate_python(text)):
            return size
    except ValidationError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size such as 4GiB or 900MB")


def lt_serve(
    model: command.Model,
    revision: command.Revision = None,
    quant: command.Quant = None,
    kv_dtype: command.KvDtype = None,
    calibrate: command.Calibrate = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = _SERVER.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = _SERVER.port,
    served_model_name: Annotated[str | None, typer.Option(help="By default the hub id or the folder's name.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="By default the container's cores.")] = None,
    max_model_len: Annotated[int | None, typer.Option(min=2, help="Prompt and output tokens together.")] = None,
    max_num_seqs: Annotated[int, typer.Option(min=1, help="Requests that run at once.")] = _ENGINE.max_num_seqs,
    max_waiting: Annotated[
        int, typer.Option(min=1, help="Requests that may queue; more get 429.")
    ] = _ENGINE.max_waiting,
    memory: Annotated[
        int | None,
        typer.Option(parser=_size, metavar="SIZE", help="For the worker: weights, runtime and KV pool, such as 4GiB."),
    ] = None,
    speculate: Annotated[
        Speculation | None, typer.Option(help="Guess tokens from the text so far. The output stays the same.")
    ] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file to use in place of the model's.")] = None,
    template_date: Annotated[str | None, typer.Option(help="What the template sees as today: YYYY-MM-DD.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this bearer token.")] = None,
) -> None:
    """Serve MODEL over OpenAI's HTTP API. Anything but a .pt2 is first compiled into a cache."""
    spec = command.build_spec(model, revision, quant, kv_dtype, calibrate)
    engine_options = EngineOptions(threads, memory, max_model_len, max_num_seqs, max_waiting, speculate)
    options = ServerOptions(host, port, served_model_name, chat_template, template_date, api_key)
    listener = _listen(host, port)
    engine: Future[Engine] = Future()
    engine.set_running_or_notify_cancel()

    def start() -> None:
        try:
            engine.set_result(Engine(builds.obtain(spec), engine_options))
        except Exception as error:
            engine.set_exception(error)

    if package := builds.as_it_is(spec):
        engine.set_result(Engine(package, engine_options))
    else:
        threading.Thread(target=start, daemon=True).start()  # `/live` must answer during a compile

    from ltserve.serving.server import serve  # only now, so that it loads while the worker imports torch

    serve(engine, listener, options)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise LtserveError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None


def main() -> None:
    command.run(lt_serve)
