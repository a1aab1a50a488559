
const REPLY_MILLISECONDS = 600_000;

// Each side has its own conversation, since the two models answer differently.
const sides = ["left", "right"].map((id) => ({ select: $(id), name: $(`${id}-name`), turns: $(`${id}-turns`), messages: [] }));
let cards = [];
let asking = new AbortController();
let replying = 0;

// A side keeps its model for good once it has one, even if that model is deleted.
function offerModels(models) {
  cards = models.filter(({ kind }) => kind === "language");
  const names = cards.map(({ id }) => id);
  for (const node of document.querySelectorAll(".language")) node.hidden = !names.length;
  sides.forEach(({ select }, i) => {
    const chosen = select.value || names.at(-i);
    const offered = !chosen || names.includes(chosen) ? names : [...names, chosen];
    if (JSON.stringify([...select.options].map(({ value }) => value)) !== JSON.stringify(offered))
      select.replaceChildren(...offered.map((name) => new Option(name, name, false, name === chosen)));
  });
  showChoices();
}

function showChoices() {
  for (const { select, name } of sides) update(name, select.value);
  $("images").hidden = !sides.some(({ select }) => cards.find(({ id }) => id === select.value)?.reads_images);
}

function settings() {
  if (!$("settings").checkValidity()) throw new Error("A sampling setting is out of its range");
  const numbers = ["temperature", "top_p", "max_tokens", "seed"].filter((name) => $(name).value !== "");
  const chosen = Object.fromEntries(numbers.map((name) => [name, $(name).valueAsNumber]));
  try {
    return $("tools").value.trim() ? { ...chosen, tools: JSON.parse($("tools").value) } : chosen;
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

function addTurn({ turns }, who, ...children) {
  const turn = html("div", { class: "turn" }, html("p", { class: "faint" }, who), ...children);
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  return turn;
}

async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Returns whether the model answered. Only then do `added` join the conversation.
async function answer(side, added, chosen) {
  const [thought, text] = [html("p", { class: "faint" }), html("p", { class: "answer" })];
  const model = side.select.value;
  const turn = addTurn(side, model, thought, text);
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const body = JSON.stringify({ ...chosen, model, messages: [...system, ...side.messages, ...added], stream: true });
  const signal = AbortSignal.any([asking.signal, AbortSignal.timeout(REPLY_MILLISECONDS)]);
  const calls = [];
  let ending;
  $("send").disabled = ++replying > 0;
  try {
    for await (const { choices } of chunks(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      const { delta, finish_reason } = choices[0];
      thought.append(delta.reasoning_content ?? "");
      text.append(delta.content ?? "");
      for (const { index, ...call } of delta.tool_calls ?? [])
        if (calls[index]) calls[index].function.arguments += call.function.arguments;
        else calls[index] = call;
      ending = finish_reason;
      side.turns.scrollTop = side.turns.scrollHeight;
    }
    if (!ending) throw new Error("The reply broke off");
    const called = calls.length > 0 && ending !== "length";
    side.messages.push(...added, { role: "assistant", content: text.textContent, ...(called && { tool_calls: calls }) });
    if (ending === "length") turn.append(html("p", { class: "faint" }, "Cut short at the limit of tokens"));
    if (called) turn.append(resultsForm(side, calls));
    return true;
  } catch (error) {
    turn.append(html("p", { class: "bad" }, error.message));
    return false;
  } finally {
    $("send").disabled = --replying > 0;
  }
}

function resultsForm(side, calls) {
  const inputs = calls.map(() => html("input", { placeholder: "Its result", required: "" }));
  const labels = calls.map(({ function: called }, i) => html("label", {}, `${called.name}(${called.arguments})`, inputs[i]));
  const form = html("form", { class: "calls" }, ...labels, html("button", {}, "Return"));
  form.onsubmit = reporting(async () => {
    const results = calls.map(({ id }, i) => ({ role: "tool", tool_call_id: id, content: inputs[i].value }));
    const chosen = settings();
    setDisabled(form, true);
    setDisabled(form, await answer(side, results, chosen));
  });
  return form;
}

function setDisabled(parent, disabled) {
  for (const control of parent.querySelectorAll("input, button")) control.disabled = disabled;
}

const reporting = (handle) => async (event) => {
  event.preventDefault();
  $("problem").replaceChildren();
  try {
    await handle();
  } catch (error) {
    $("problem").replaceChildren(error.message);
  }
};

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

$("chat").onsubmit = reporting(async () => {
  const [chosen, text] = [settings(), $("message").value];
  const urls = await Promise.all([...$("images").files].map(dataUrl));
  const content = urls.length ? [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }] : text;
  $("chat").reset();
  for (const side of sides) {
    setDisabled(side.turns, true);
    delete side.messages.at(-1)?.tool_calls; // they got no results
    addTurn(side, "You", ...urls.map((src) => html("img", { src, alt: "Your image" })), html("p", {}, text));
    answer(side, [{ role: "user", content }], chosen);
  }
});
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("send").click();
};
$("clear").onclick = () => {
  asking.abort();
  asking = new AbortController();
  for (const side of sides) {
    side.messages = [];
    side.turns.replaceChildren();
  }
};
$("settings").onsubmit = (event) => event.preventDefault();
for (const { select } of sides) select.onchange = showChoices;
