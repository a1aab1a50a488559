const { planned, measured, timeline } = JSON.parse($("data").textContent);

const bars = {};
for (const name of Object.keys({ ...planned, ...measured })) {
  if (planned[name]) bars[`${name}, planned`] = planned[name];
  if (measured[name]) bars[`${name}, measured`] = measured[name];
}
drawBars(bars, timeline.length ? measured : planned);
if ($("timeline")) drawTimeline(timeline, timeline[0].time, 240);
