"""The dashboard and the report, each as one page that loads nothing from elsewhere."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

import jinja2
import msgspec

from ltserve.profiling.recording import Recording
from ltserve.profiling.report import Report


@cache
def dashboard() -> str:
    return _page("dashboard", "api", "playground")


def report(report: Report) -> str:
    recording = report.measured or Recording()
    data = {
        "planned": report.plan.processes if report.plan else {},
        "measured": {name: process.at_peak() for name, process in recording.processes.items()},
        "limit": report.plan.limit if report.plan else recording.capacity,
        "perGpu": bool(report.plan and report.plan.device == "cuda"),
        "timeline": msgspec.to_builtins(recording.timeline),
    }
    return _page("report", verdict=list(report.verdict()), tables=list(report.tables()), data=data)


def static_page(template: str, **values: object) -> str:
    """Renders a page in the same style but with no script, from the text of a template that extends `page.html`."""
    return _templates().from_string(template).render(values)


def _page(name: str, *scripts: str, **values: object) -> str:
    """Renders a page whose Content Security Policy allows only its own script, in case markup is ever injected."""
    script = "".join(_asset(f"{each}.js") for each in ("charts", *scripts, name))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _templates().get_template(f"{name}.html").render(values, script=script, digest=digest)


def _templates() -> jinja2.Environment:
    return jinja2.Environment(loader=jinja2.FunctionLoader(_asset), autoescape=True)


def _asset(name: str) -> str:
    return (files("ltserve.monitoring") / "assets" / name).read_text("utf-8")
