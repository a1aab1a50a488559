"""`lt-serve`: parses the options, starts the models and runs the server."""

import asyncio
import os
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ltserve.cli import command
from ltserve.compile import builds
from ltserve.engine import runtimes
from ltserve.package.reader import AnyPackage, language_model
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import Cluster
from ltserve.spec.options import GRPC_PORT, BuildSpec, EngineOptions, MetricsPrefix, ServerOptions

_ENGINE, _SERVER = EngineOptions(), ServerOptions()
MIN_SECRET_LENGTH = 16


def _duration(unit: str, help: str) -> typer.models.OptionInfo:
    def parse(text: str) -> float:
        if not 0 < float(text) <= 1e6:
            raise typer.BadParameter(f"{text} is not a number of {unit.lower()} above 0 and up to a million")
        return float(text)

    option: typer.models.OptionInfo = typer.Option(parser=parse, metavar=unit, help=help)
    return option


def _adapters(flags: list[str]) -> dict[str, Path]:
    adapters: dict[str, Path] = {}
    for name, equals, path in (flag.partition("=") for flag in flags):
        if not (name and equals and path) or name in adapters:
            raise LtserveError(f"--adapter takes NAME=PATH, each name once, and not {name + equals + path!r}")
        adapters[name] = Path(path).expanduser()
    return adapters


def _cluster(secret: str | None, port: int, seconds: int) -> Cluster | None:
    """Reads the cluster from torchrun's environment variables. Each torchrun process stands for one host."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    if len(secret or "") < MIN_SECRET_LENGTH:
        raise LtserveError(f"several hosts need the same LT_WORKER_SECRET, of at least {MIN_SECRET_LENGTH} characters")
    names = {"host": "RANK", "hosts": "WORLD_SIZE", "address": "MASTER_ADDR"}
    given = {field: os.environ.get(name) for field, name in names.items()}
    with suppress(ValueError):
        cluster = msgspec.convert(given | {"port": port, "secret": secret, "seconds": seconds}, Cluster, strict=False)
        if 0 <= cluster.host < cluster.hosts and cluster.address.encode("idna"):
            return cluster
    raise LtserveError(f"several hosts need a RANK below WORLD_SIZE, and a MASTER_ADDR; they have {given}")


def lt_serve(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Hub ids, checkpoint folders, model.py files or .pt2 packages."),
    ],
    revision: command.Revision = None,
    quant: command.Quant = None,
    kv_dtype: command.KvDtype = None,
    text_only: command.TextOnly = False,
    calibrate: command.Calibrate = None,
    merge: command.Merge = None,
    tp: command.Tp = None,
    pp: command.Pp = None,
    ep: command.Ep = None,
    device: command.Device = "auto",
    cuda_arch: command.CudaArch = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = _SERVER.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port; 0 picks a free one.")] = _SERVER.port,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"The gRPC port; 0 picks a free one. [default: {GRPC_PORT} if free]"),
    ] = None,
    ssl_certfile: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A PEM certificate chain, for TLS on both ports.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="The TLS private key.")] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The name of each MODEL, in order. [default: its hub id or file name]")
    ] = None,
    threads: command.Threads = None,
    max_model_len: command.MaxModelLen = None,
    max_num_seqs: command.MaxNumSeqs = _ENGINE.max_num_seqs,
    max_waiting: Annotated[
        int, typer.Option(min=1, help="The most requests that may queue. Further ones get HTTP 429.")
    ] = _ENGINE.max_waiting,
    request_timeout: Annotated[float, _duration("SECONDS", "Time allowed for a request, including queueing.")] = 3600,
    drain_timeout: Annotated[float, _duration("SECONDS", "Time allowed to drain on SIGTERM.")] = _SERVER.drain_timeout,
    memory: command.Memory = None,
    host_memory: command.HostMemory = None,
    speculate: command.Speculate = _ENGINE.speculate,
    draft_model: command.DraftModel = None,
    chat_template: command.ChatTemplate = None,
    template_date: command.TemplateDate = None,
    api_key: Annotated[str | None, typer.Option(help="Require this bearer token.")] = None,
    admin_key: Annotated[str | None, typer.Option(help="Require this token to train or change adapters.")] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN,...", help="Let web pages from these origins call the server.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Also accept these Host names, as behind a proxy.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Fetch images by URL from these hosts, and no others.")
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Where to store files, jobs and adapters. [default: user data directory]"),
    ] = None,
    max_disk: Annotated[int | None, command.size_option("The data folder's size limit. More gets HTTP 507.")] = None,
    keep_files: Annotated[float | None, _duration("DAYS", "Delete uploads and results after this many days.")] = None,
    keep_checkpoints: Annotated[float | None, _duration("DAYS", "Delete checkpoints this long after a job.")] = None,
    keep_responses: Annotated[float, _duration("DAYS", "Delete responses at this age.")] = _SERVER.keep_responses,
    adapter: Annotated[list[str] | None, typer.Option(metavar="NAME=PATH", help="Serve a PEFT adapter.")] = None,
    adapter_dir: Annotated[
        str | None,  # not a Path, which Click would look for on a mount that may hang
        typer.Option(metavar="DIRECTORY", help="A folder of loadable adapters and names, which replicas may share."),
    ] = None,
    allow_base_mismatch: command.AllowBaseMismatch = False,
    max_adapters: command.MaxAdapters = None,
    max_lora_rank: command.MaxLoraRank = None,
    train_memory: command.TrainMemory = None,
    train_precision: command.TrainPrecision = "auto",
    train_share: Annotated[
        float, typer.Option(min=0.01, max=0.99, help="The share of time that a job gets while requests are running.")
    ] = _ENGINE.train_share,
    metrics_prefix: Annotated[
        MetricsPrefix, typer.Option(help="The prefix of metric names. Use vllm with tools made for vLLM.")
    ] = _SERVER.metrics_prefix,
    log_requests: Annotated[bool, typer.Option(help="Log a line of JSON for each request, without its text.")] = True,
    otlp_traces_endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Send a span for each request to this OTLP/HTTP endpoint.")
    ] = None,
    worker_secret: Annotated[
        str | None, typer.Option(help="The secret with which hosts authenticate each other under torchrun.")
    ] = None,
    worker_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The port where host 0 accepts the other hosts under torchrun.")
    ] = 29600,
    rendezvous_timeout: Annotated[
        int, typer.Option(min=1, max=1500, help="Seconds to wait for the other hosts.")
    ] = 300,
) -> None:
    """Serve each MODEL over HTTP and gRPC. A model that is not a .pt2 is first compiled and cached.

    Compile options apply to the first MODEL. Those for adapters, training, memory and the draft model apply to the
    first language model.
    """
    given = dict(locals())
    if len(names := served_model_name or []) > len(models) or "" in names:
        raise LtserveError(f"--served-model-name gives {names}; it takes one name for each of {len(models)} MODEL")
    spec = command.build_spec(models[0], given)
    cluster = _cluster(worker_secret, worker_port, rendezvous_timeout)
    specs = [spec, *(BuildSpec(other, device="cpu" if device == "cpu" else "auto") for other in models[1:])]
    if cluster and len(specs) > 1:
        raise LtserveError(f"serving on several hosts takes one MODEL, and {len(specs)} were given")
    if cluster and cluster.host:
        from ltserve.executor.relay import HostRelay

        package = language_model(builds.get_or_build(spec), "serving on several hosts")
        asyncio.run(HostRelay(package, cluster, threads).run(drain_timeout))
        return
    engine_options = command.collect(EngineOptions, given, cluster=cluster)
    adapters, root = _adapters(adapter or []), Path(adapter_dir).absolute() if adapter_dir else None
    options = command.collect(ServerOptions, given, served_model_names=names, adapters=adapters, adapter_dir=root)
    listener = _listen(host, port)
    started: Future[list[runtimes.Runtime]] = Future()
    started.set_running_or_notify_cancel()

    def run(packages: list[AnyPackage]) -> None:
        draft = builds.draft_package(engine_options.used_draft_model, spec, packages)
        running = runtimes.start(packages, engine_options, draft)
        for pair in zip(specs, packages, strict=True):
            builds.log_device(*pair)
        started.set_result(running)

    def start() -> None:
        try:
            run([builds.get_or_build(each) for each in specs])
        except Exception as error:
            started.set_exception(error)

    found = [builds.prebuilt(each) for each in specs]
    if all(found) and not engine_options.used_draft_model:
        run(list(filter(None, found)))
    else:
        threading.Thread(target=start, daemon=True).start()  # `/live` must answer during a compile

    from ltserve.serving.server import serve  # imported late, to overlap with the worker's import of torch

    serve(started, models, listener, options)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise LtserveError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None


def main() -> None:
    command.run(lt_serve)
