
const KEPT = 180; // snapshots, one a second
const LONGEST_GAP = 5; // seconds without a snapshot, after which the charts start afresh

const history = [];
let refusal = 0; // the status with which the server refused this key; it is not asked again until there is another

function record(snapshot) {
  const held = {};
  for (const { name, ledgers } of snapshot.models)
    for (const ledger of ledgers) held[`${snapshot.models.length > 1 ? `${name} ` : ""}rank ${ledger.rank}`] = ledger.held;
  held.front = snapshot.front.held;
  const count = (name) => sum(snapshot.models.map(({ activity }) => activity[name]));
  if (snapshot.time - history.at(-1)?.time > LONGEST_GAP) history.length = 0;
  history.push({ time: snapshot.time, held, count });
  history.splice(0, history.length - KEPT);
}

// How much one counter grew for each unit of another, or for each second, over the last few snapshots. It is null
// while the other stands still.
function rates(counter, per) {
  const now = history.at(-1).time;
  return history.map((after, i) => {
    const before = history[Math.max(0, i - 3)];
    const span = per ? after.count(per) - before.count(per) : after.time - before.time;
    return [after.time - now, span > 0 ? Math.max(0, after.count(counter) - before.count(counter)) / span : null];
  });
}

function drawLines(id, series) {
  const latest = ({ points }) => (points.at(-1)[1] === null ? "–" : number(points.at(-1)[1]));
  const keys = series.map((each) => key(`${each.name} ${latest(each)}`, each.colour));
  update($(id), chart($(id).clientWidth, series, { height: 120 }), html("div", { class: "legend" }, ...keys));
}

function drawServer(snapshot) {
  record(snapshot);
  const { time, held, count } = history.at(-1);
  const [generated, requests] = [rates("generation_tokens_total"), rates("e2e_request_latency_seconds_count")];
  const milliseconds = (name) => rates(`${name}_sum`, `${name}_count`).map(([x, y]) => [x, y && 1000 * y]);
  const accepted = rates("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total").at(-1)[1];
  const language = snapshot.models.filter(({ activity }) => activity.kv_cache_tokens);
  const ifLanguage = (...items) => (language.length ? items : []);
  const tiles = [
    [bytes(sum(Object.values(held).flatMap(Object.values))), `of ${bytes(snapshot.capacity)}`],
    ...language.map(({ name, activity }) => [
      `${Math.round(100 * activity.kv_cache_usage_perc)}%`,
      `of the KV pool's ${number(activity.kv_cache_tokens)} tokens${language.length > 1 ? ` for ${name}` : ""}`,
    ]),
    [number(requests.at(-1)[1] ?? 0), "requests a second"],
    ...ifLanguage(
      [number(generated.at(-1)[1] ?? 0), "tokens generated a second"],
      [accepted === null ? "–" : `${Math.round(100 * accepted)}%`, "of the latest draft tokens accepted"],
    ),
    [`${count("num_requests_running")} + ${count("num_requests_waiting")}`, "requests running and waiting"],
    [count("worker_restarts_total"), "worker restarts"],
    ...snapshot.gpus.map((gpu) => [bytes(gpu.used), `of ${bytes(gpu.total)} on ${gpu.device}`]),
  ];
  update($("served"), snapshot.models.map(({ name }) => name).join(", "));
  update($("tiles"), ...tiles.map(([value, words]) => html("div", { class: "tile" }, html("b", {}, value), html("p", { class: "faint" }, words))));
  drawBars(held);
  drawTimeline(history, time, 190);
  drawLines("throughput", [
    { name: "prompt tokens", colour: COLOURS.kv_in_use, points: rates("prompt_tokens_total") },
    ...ifLanguage(
      { name: "generated", colour: COLOURS.weights, points: generated },
      { name: "trained", colour: COLOURS.activations, points: rates("training_tokens_total") },
    ),
    ...(language.length ? [] : [{ name: "requests", colour: COLOURS.weights, points: requests }]),
  ]);
  drawLines("latency", [
    ...ifLanguage(
      { name: "to the first token", colour: COLOURS.adapters, points: milliseconds("time_to_first_token_seconds") },
      { name: "between tokens", colour: COLOURS.communication, points: milliseconds("inter_token_latency_seconds") },
    ),
    { name: "whole request", colour: COLOURS.runtime, points: milliseconds("e2e_request_latency_seconds") },
  ]);
}

function drawJob(job) {
  const series = [
    { name: "training loss", colour: COLOURS.weights, points: job.train_loss },
    { name: "validation loss", colour: COLOURS.optimizer, points: job.valid_loss },
  ].filter(({ points }) => points.length);
  const labels = Object.entries(job.metadata ?? {}).map(([name, value]) => `${name}: ${value}`);
  return html(
    "div",
    { class: "job" },
    row(job.fine_tuned_model ?? job.id, job.status),
    html("p", { class: "faint" }, labels.join(", ")),
    html("p", { class: job.error?.message ? "bad" : "faint" }, job.error?.message ?? job.message),
    series.length ? chart($("jobs").clientWidth, series, { height: 130, across: (step) => `step ${step}` }) : "",
    html("div", { class: "legend" }, ...series.map(({ name, colour }) => key(name, colour))),
  );
}

function report(problem, isStale) {
  const seen = isStale && history.length ? `. These figures are from ${new Date(1000 * history.at(-1).time).toLocaleTimeString()}` : "";
  update($("status"), problem ? problem + seen : "Live");
  $("status").classList.toggle("bad", Boolean(problem));
  document.body.classList.toggle("stale", isStale);
}

// Without the admin key nothing is polled, so the models are listed when a drop-down is about to open.
async function listModels() {
  if (refusal === 403) await get("v1/models").then(({ data }) => offerModels(data), console.error);
}

async function refresh(withLists) {
  let problem = "";
  try {
    await call("health").catch((error) => {
      if (!error.status) throw error;
      problem = `Not healthy: ${error.message}`;
    });
    if (!refusal) {
      const { snapshot, models, jobs } = await get(`dashboard/state?lists=${withLists}`);
      drawServer(snapshot);
      if (models) offerModels(models);
      if (jobs) update($("jobs"), ...(jobs.length ? jobs.map(drawJob) : [html("p", { class: "faint" }, "None yet")]));
    }
  } catch (error) {
    if ([401, 403].includes(error.status)) refusal = error.status;
    else return report(problem || error.message, true);
    await listModels();
  }
  const locked = { 401: apiKey ? "That key is wrong" : "This server needs a key", 403: "Memory and jobs need the admin key" };
  $("unlock").hidden = !refusal;
  report(problem || locked[refusal], Boolean(refusal));
}

let tick = 0;
for (const { select } of sides) select.onfocus = listModels;
$("key").oninput = () => $("key").setCustomValidity("");
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  const given = $("key").value.trim();
  if (/[^ -~]/.test(given)) {
    $("key").setCustomValidity("This key has a character that no key can have, such as a curly quote");
    return $("key").reportValidity();
  }
  [apiKey, refusal, tick, $("key").value] = [given, 0, 0, ""];
};

for (;;) {
  if (!document.hidden) await refresh(tick++ % 3 === 0);
  await new Promise((resume) => setTimeout(resume, 1000));
}
