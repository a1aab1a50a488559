"""The routes for the dashboard: its page, and the state that it polls."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from ltserve.monitoring import pages
from ltserve.serving.http import listings, resources
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.storage.records import ENDED, JobRecord
from ltserve.serving.workspace.workspace import Workspace

NEWEST_JOBS, MAX_EVENTS = 3, 2000


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    final_losses: dict[str, Json] = {}  # of the jobs on the page that have ended, whose events need no second reading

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
            jobs = await _jobs(catalog.workspace, final_losses) if catalog.workspace else []
            found |= {"models": catalog.cards(), "jobs": jobs}
        return json_response(found)


async def _jobs(workspace: Workspace, final_losses: dict[str, Json]) -> list[Json]:
    """The running job, and then the newest."""
    newest_first = workspace.jobs.all()[::-1]
    running = [job for job in newest_first if job.status == "running"]
    jobs = running + [job for job in newest_first if job.status != "running"][:NEWEST_JOBS]
    shown, ended = [], dict[str, Json]()
    for job in jobs:
        losses = final_losses.get(job.id) or await _losses(workspace, job)
        ended |= {job.id: losses} if job.status in ENDED else {}
        latest = await workspace.jobs.events(job.id, None, 1)
        shown.append(resources.job(job, None) | losses | {"message": latest[0].message if latest else ""})
    final_losses.clear()
    final_losses |= ended
    return shown


async def _losses(workspace: Workspace, job: JobRecord) -> Json:
    figures = [event.data for event in (await workspace.jobs.events(job.id, None, MAX_EVENTS))[::-1] if event.data]
    return {
        name: [(each["step"], each[name]) for each in figures if each.get(name) is not None]
        for name in ("train_loss", "valid_loss")
    }
