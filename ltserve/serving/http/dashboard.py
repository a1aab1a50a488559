"""The routes for the dashboard: its page, and the state that it polls."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from ltserve.monitoring import pages
from ltserve.serving.http import listings, resources
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.storage.records import JobRecord
from ltserve.serving.workspace.workspace import Workspace

NEWEST_JOBS, MAX_EVENTS = 3, 2000


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.get("/")
    async def root() -> Response:
        return RedirectResponse("dashboard")  # relative, so that it works under a proxy's prefix

    @app.get("/dashboard")
    async def dashboard() -> Response:
        return HTMLResponse(pages.dashboard(), headers={"x-frame-options": "DENY"})

    @app.get("/dashboard/state", **takes(query=["lists"]))
    async def state(request: Request) -> Response:
        catalog = lifecycle.catalog
        found: Json = {"snapshot": await catalog.monitor.snapshot()}
        if listings.flag(request, "lists"):
            found |= {"models": catalog.cards(), "jobs": await _jobs(catalog.workspace) if catalog.workspace else []}
        return json_response(found)


async def _jobs(workspace: Workspace) -> list[Json]:
    """The running job, and then the newest."""
    newest_first = workspace.jobs.all()[::-1]
    running = [job for job in newest_first if job.status == "running"]
    others = [job for job in newest_first if job.status != "running"]
    return [await _job(workspace, job) for job in running + others[:NEWEST_JOBS]]


async def _job(workspace: Workspace, job: JobRecord) -> Json:
    events = (await workspace.jobs.events(job.id, None, MAX_EVENTS))[::-1]
    figures = [event.data for event in events if event.data]
    losses = {
        name: [(each["step"], each[name]) for each in figures if each.get(name) is not None]
        for name in ("train_loss", "valid_loss")
    }
    return resources.job(job, None) | losses | {"message": events[-1].message if events else ""}
