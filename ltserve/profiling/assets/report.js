const { planned, timeline } = JSON.parse($("data").textContent);
const size = ({ held }) => sum(Object.values(held).flatMap(Object.values));
const measured = timeline.length ? timeline.reduce((most, each) => (size(each) > size(most) ? each : most)).held : {};

const bars = {};
for (const name of Object.keys({ ...planned, ...measured })) {
  if (planned[name]) bars[`${name}, planned`] = planned[name];
  if (measured[name]) bars[`${name}, measured`] = measured[name];
}
drawBars(bars, timeline.length ? measured : planned);
if ($("timeline")) drawTimeline(timeline, timeline[0].time, 240);
