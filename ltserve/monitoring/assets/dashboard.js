const KEPT = 180; // snapshots, one a second
const SHOWN_JOBS = 3;
const MOST_EVENTS = 2000;
const JOBS = "v1/fine_tuning/jobs";

let apiKey = ""; // never stored: a reload asks again
let asking = new AbortController();
const history = [];
const curves = new Map(); // the events of finished jobs, which no longer change

async function call(path, options = {}) {
  const headers = apiKey ? { authorization: `Bearer ${apiKey}` } : {};
  const reply = await fetch(path, { signal: AbortSignal.timeout(10_000), ...options, headers });
  if (reply.ok) return reply;
  const message = (await reply.json().catch(() => null))?.error?.message ?? `HTTP ${reply.status}`;
  throw Object.assign(new Error(message), { status: reply.status });
}
const get = async (path) => (await call(path)).json();

function record(snapshot) {
  const held = {};
  for (const { name, ledgers } of snapshot.models)
    for (const ledger of ledgers) held[`${snapshot.models.length > 1 ? `${name} ` : ""}rank ${ledger.rank}`] = ledger.held;
  held.front = snapshot.front.held;
  const count = (name) => sum(snapshot.models.map(({ activity }) => activity[name]));
  history.push({ time: snapshot.time, held, count });
  history.splice(0, history.length - KEPT);
}

// How much one counter grew for each unit of another, or for each second, over the last few snapshots.
function rates(counter, per) {
  const now = history.at(-1).time;
  return history.flatMap((after, i) => {
    const before = history[Math.max(0, i - 3)];
    const span = per ? after.count(per) - before.count(per) : after.time - before.time;
    return span > 0 ? [[after.time - now, Math.max(0, after.count(counter) - before.count(counter)) / span]] : [];
  });
}

function drawLines(id, series) {
  const latest = ({ points }) => (points.length ? number(points.at(-1)[1]) : "–");
  const keys = series.map((each) => key(`${each.name} ${latest(each)}`, each.colour));
  $(id).replaceChildren(chart($(id).clientWidth, series, { height: 120 }), html("div", { class: "legend" }, ...keys));
}

function drawServer(snapshot) {
  record(snapshot);
  const { time, held, count } = history.at(-1);
  const generated = rates("generation_tokens_total");
  const milliseconds = (name) => rates(`${name}_sum`, `${name}_count`).map(([x, y]) => [x, 1000 * y]);
  const accepted = rates("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total").at(-1);
  const { activity } = snapshot.models.find((model) => model.activity.kv_cache_tokens) ?? snapshot.models[0];
  const tiles = [
    [bytes(sum(Object.values(held).flatMap(Object.values))), `of ${bytes(snapshot.capacity)}`],
    [`${Math.round(100 * activity.kv_cache_usage_perc)}%`, `of the KV pool's ${number(activity.kv_cache_tokens)} tokens`],
    [number(generated.at(-1)?.[1] ?? 0), "tokens generated a second"],
    [`${count("num_requests_running")} + ${count("num_requests_waiting")}`, "requests running and waiting"],
    [accepted ? `${Math.round(100 * accepted[1])}%` : "–", "of the latest draft tokens accepted"],
    [count("worker_restarts_total"), "worker restarts"],
    ...snapshot.gpus.map((gpu) => [bytes(gpu.used), `of ${bytes(gpu.total)} on ${gpu.device}`]),
  ];
  $("tiles").replaceChildren(
    ...tiles.map(([value, words]) => html("div", { class: "tile" }, html("b", {}, value), html("p", { class: "faint" }, words))),
  );
  drawBars(held);
  drawTimeline(history, time, 190);
  drawLines("throughput", [
    { name: "generated", colour: COLOURS.weights, points: generated },
    { name: "prompt", colour: COLOURS.kv_in_use, points: rates("prompt_tokens_total") },
    { name: "trained", colour: COLOURS.activations, points: rates("training_tokens_total") },
  ]);
  drawLines("latency", [
    { name: "to the first token", colour: COLOURS.adapters, points: milliseconds("time_to_first_token_seconds") },
    { name: "between tokens", colour: COLOURS.communication, points: milliseconds("inter_token_latency_seconds") },
  ]);
}

async function drawJob(job) {
  const version = `${job.id} ${job.status}`;
  const events = curves.get(version) ?? (await get(`${JOBS}/${job.id}/events?limit=${MOST_EVENTS}`)).data.reverse();
  if (job.finished_at) curves.set(version, events);
  const losses = (name) => events.filter(({ data }) => data?.[name] != null).map(({ data }) => [data.step, data[name]]);
  const series = [
    { name: "training loss", colour: COLOURS.weights, points: losses("train_loss") },
    { name: "validation loss", colour: COLOURS.optimizer, points: losses("valid_loss") },
  ].filter(({ points }) => points.length);
  const labels = Object.entries(job.metadata ?? {}).map(([name, value]) => `${name}: ${value}`);
  return html(
    "div",
    { class: "job" },
    row(job.fine_tuned_model ?? job.id, job.status),
    html("p", { class: "faint" }, labels.join(", ")),
    html("p", { class: job.error?.message ? "bad" : "faint" }, job.error?.message ?? events.at(-1)?.message ?? ""),
    series.length ? chart($("jobs").clientWidth, series, { height: 130, across: (step) => `step ${step}` }) : "",
  );
}

async function drawJobs() {
  const { data } = await get(`${JOBS}?limit=${SHOWN_JOBS}`);
  const jobs = await Promise.all(data.map(drawJob));
  $("jobs").replaceChildren(...(jobs.length ? jobs : [html("p", { class: "faint" }, "None yet")]));
}

// Returns whether there is a language model.
async function offerModels() {
  const names = (await get("v1/models")).data.filter(({ kind }) => kind === "language").map(({ id }) => id);
  for (const [select, fallback] of [[$("left"), names[0]], [$("right"), names.at(-1)]]) {
    if (JSON.stringify([...select.options].map(({ value }) => value)) === JSON.stringify(names)) continue;
    const chosen = select.dataset.chosen && names.includes(select.value) ? select.value : fallback;
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  return names.length > 0;
}

async function answer(side, content, signal) {
  const out = $(`${side}-answer`);
  out.replaceChildren();
  out.classList.remove("bad");
  try {
    const request = { model: $(side).value, messages: [{ role: "user", content }], temperature: 0, max_tokens: 512, stream: true };
    const reply = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", piece; !(piece = await reader.read()).done; ) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: {"))) {
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new Error(chunk.error.message);
        out.append(chunk.choices[0]?.delta.content ?? "");
      }
    }
  } catch (error) {
    if (signal.reason?.name === "AbortError") return; // a newer message has replaced this one
    out.classList.add("bad");
    out.replaceChildren(error.message);
  }
}

async function refresh(tick) {
  try {
    const slow = tick % 3 === 0 || !$("unlock").hidden;
    const tunable = slow && (await offerModels());
    drawServer(await get("profile"));
    if (tunable) await drawJobs();
    $("unlock").hidden = true;
    $("status").replaceChildren("Live");
    $("status").classList.remove("bad");
  } catch (error) {
    const locked = { 401: "This server needs a key", 403: "Memory and jobs need the admin key" }[error.status];
    if (locked) $("unlock").hidden = false;
    $("status").replaceChildren(locked ?? error.message);
    $("status").classList.add("bad");
  }
}

for (const side of ["left", "right"]) $(side).onchange = () => ($(side).dataset.chosen = "yes");
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("key").value = "";
};
$("chat").onsubmit = (event) => {
  event.preventDefault();
  asking.abort();
  asking = new AbortController();
  const signal = AbortSignal.any([asking.signal, AbortSignal.timeout(600_000)]);
  for (const side of ["left", "right"]) answer(side, $("message").value, signal);
};

for (let tick = 0; ; tick++) {
  if (!document.hidden) await refresh(tick);
  await new Promise((resume) => setTimeout(resume, 1000));
}
