const { planned, measured, limit, perGpu, timeline } = JSON.parse($("data").textContent);

const [bars, limits] = [{}, {}];
const sources = Object.entries({ planned, measured }).filter(([, processes]) => Object.keys(processes).length);
for (const [source, processes] of perGpu ? [] : sources) {
  const title = `all processes, ${source}`;
  bars[title] = Object.fromEntries(Object.keys(COLOURS).map((purpose) => [purpose, totalOf(processes, purpose)]));
  limits[title] = limit;
}
for (const name of Object.keys({ ...planned, ...measured }))
  for (const [source, processes] of sources.filter(([, each]) => each[name])) {
    bars[`${name}, ${source}`] = processes[name];
    if (perGpu && name !== "front") limits[`${name}, ${source}`] = limit;
  }
drawBars(bars, timeline.length ? measured : planned, limits);
if ($("timeline")) drawTimeline(timeline, timeline[0].time, 240);
