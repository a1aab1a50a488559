"""What programs may rely on, a line for each thing. A line that was released stays in `surface.txt` for good.

Usage: python -m tests.samples.surface URL >> tests/samples/surface.txt      Prints the lines that it lacks.
"""

import importlib
import importlib.metadata
import inspect
import sys
from pathlib import Path
from unittest import mock

import httpx
import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

import ltserve

PUBLIC = "ltserve", "ltserve.layers", "ltserve.parallel", "ltserve.kernels.sparse"
NEVER_CALLED = "ltserve.LtserveError", "ltserve.Model", "ltserve.layers.Batch"
RECORDED = set(Path(__file__).with_suffix(".txt").read_text().splitlines())


def _callable(name, function):
    """A `?` marks what has a default."""
    for i, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = i if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        if parameter.name != "self":
            yield f"{name} {place} {parameter.name}{'' if parameter.default is parameter.empty else '?'}"


def python():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if name not in NEVER_CALLED:
                yield from _callable(name, value)
    for name in "generate", "stream", "embed":
        yield from _callable(f"ltserve.Model.{name}", getattr(ltserve.Model, name))


def _command(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} {i} {argument.name}" for i, argument in enumerate(arguments))
    for option in (each for each in command.params if each not in arguments):
        yield from (f"{name} {flag}" for flag in option.opts + option.secondary_opts)
        yield from (f"{name} {option.opts[0]} {choice}" for choice in option.type_descriptor.choices or ())
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def commands():
    for script in importlib.metadata.distribution("ltserve").entry_points:
        with mock.patch("ltserve.cli.command.run") as run:
            script.load()()
        app = typer.Typer(add_completion=False)
        for function in run.call_args.args:
            app.command()(function)
        yield from _command(script.name, typer.main.get_command(app))


def routes(url):
    document = httpx.get(f"{url}/openapi.json", trust_env=False).json()

    def fields(schema, within=()):
        if (reference := schema.get("$ref")) and reference not in within:
            yield from fields(document["components"]["schemas"][reference.rpartition("/")[2]], (*within, reference))
        for inner in filter(None, [*schema.get("anyOf", ()), schema.get("items")]):
            yield from fields(inner, within)
        for name, inner in schema.get("properties", {}).items():
            yield name
            yield from (f"{name}.{field}" for field in fields(inner, within))

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} ?{each['name']}" for each in operation.get("parameters", ()) if each["in"] == "query")
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{route} {field}" for field in fields(body["schema"]))


def _message(scope, message):
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
        many = "[]" * (field.label == field.LABEL_REPEATED)
        yield f"proto {scope}.{message.name} {field.number} {field.name} {kind}{many}"
    for nested in message.nested_type:
        yield from _message(f"{scope}.{message.name}", nested)


def protos():
    descriptors = Path(ltserve.__file__).parent / "proto/descriptors.binpb"
    for file in FileDescriptorSet.FromString(descriptors.read_bytes()).file:
        for message in file.message_type:
            yield from _message(file.package, message)
        for service in file.service:
            for call in service.method:
                yield f"rpc {file.package}.{service.name}/{call.name} {call.input_type} {call.output_type}"


def surface(url):
    return {*python(), *commands(), *routes(url), *protos()}


if __name__ == "__main__":
    print(*sorted(surface(sys.argv[1]) - RECORDED), sep="\n")
