// Texts and labels reach the page only as text nodes.
const $ = (id) => document.getElementById(id);
const SHOWN_BARS = 8;
const TYPING_PAUSE_MS = 150;
const ABOUT = {
  classification: "Gives a text one label.",
  multilabel: "Gives a text any number of labels.",
  regression: "Gives a number.",
  ner: "Finds entities in a text.",
  qa: "Finds the answer to a question in its context.",
  choice: "Picks one of the choices.",
  embedding: "Ranks texts by their likeness to a query.",
  encoder: "Ranks texts by their likeness to a query.",
  rerank: "Ranks texts by their relevance to a query.",
  extract: "Picks the sentences that sum a text up.",
  generation: "Writes text.",
  masks: "Fills each [MASK] in a text.",
  several: "Answers for several tasks at once.",
};
const RANKING = ["rerank", "embedding", "encoder"];

let model;
let running;
let pause;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const percent = (score) => `${(100 * score).toFixed(1)}%`;
const lines = (text) => text.split("\n").filter((line) => line.trim());

function bars(items, format = percent) {
  const rows = items.map(({ label, score, given }, rank) => {
    const fill = element("div", "");
    fill.style.width = percent(Math.max(0, Math.min(1, score)));
    const leads = given ?? rank === 0;
    const track = element("div", leads ? "track" : "track faint", fill);
    const parts = label.split(/(?<=_)/).flatMap((part) => [part, element("wbr", "")]);
    const cells = [element("bdi", "", ...parts), track, element("span", "", format(score))];
    return element("div", leads ? "bar given" : "bar", ...cells);
  });
  const rest = rows.splice(Math.max(SHOWN_BARS, items.findLastIndex((item) => item.given) + 1));
  if (rest.length) {
    rows.push(element("details", "", element("summary", "", `${rest.length} more`), ...rest));
  }
  if (items.every((item) => item.given === false)) {
    rows.unshift(element("p", "soft", "No score reaches the threshold, so no label is given."));
  }
  return rows;
}

function marked(text, spans) {
  // The server counts code points, and JavaScript's strings count UTF-16 units.
  const points = [...text];
  const passage = element("p", "passage");
  let at = 0;
  for (const { start, end, label, score } of spans) {
    const mark = element("mark", "", points.slice(start, end).join(""));
    const hue = [...(label ?? "")].reduce((sum, c) => (sum * 31 + c.codePointAt(0)) % 360, 250);
    mark.style.setProperty("--hue", hue);
    mark.title = percent(score);
    if (label) mark.append(element("small", "", label));
    passage.append(points.slice(at, start).join(""), mark);
    at = end;
  }
  passage.append(points.slice(at).join(""));
  passage.dir = "auto";
  return passage;
}

const value = (number) => element("p", "value", String(Number(number.toPrecision(5))));

function shown(found, texts) {
  if (Array.isArray(found)) {
    return model.task === "regression" ? [value(found[0].score)] : bars(found);
  }
  if (model.task === "several" && !found.part) {
    return Object.entries(found).flatMap(([name, own]) => [
      element("h2", "", name),
      ...shown({ ...own, part: true }, texts),
    ]);
  }
  if (found.entities) {
    const none = found.entities.length ? [] : [element("p", "soft", "No entities.")];
    return [...none, marked(texts[0], found.entities)];
  }
  if ("answer" in found) {
    if (found.answer === null) return [element("p", "soft", "The context holds no answer.")];
    return [...bars([{ label: found.answer, score: found.score }]), marked(texts[1], [found])];
  }
  if (found.masks) {
    const options = found.masks.flatMap(({ top_k }, index) => [
      element("h2", "", `Mask ${index + 1}`),
      ...bars(top_k.map(({ token, score }) => ({ label: token, score }))),
    ]);
    return [marked(found.filled, []), ...options];
  }
  if (found.top_k) {
    const given = (label) => found.labels?.includes(label) ?? label === found.label;
    return bars(found.top_k.map((t) => ({ ...t, label: t.choice ?? t.label, given: given(t.label) })));
  }
  return ["summary" in found ? marked(found.summary, []) : value(found.label ?? found.score)];
}

async function call(route, body, signal) {
  const key = $("key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const sent = body && { method: "POST", body: JSON.stringify(body, (_, v) => v?.toWellFormed?.() ?? v) };
  if (sent) {
    const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    const secret = key ? ' -H "Authorization: Bearer $PLMFORGE_API_KEY"' : "";
    const address = quoted(new URL(route, location).href);
    $("curl").textContent = `curl ${address}${secret} --json ${quoted(sent.body)}`;
    $("call").hidden = false;
  }
  const response = await fetch(route, { headers, signal, ...sent });
  if (response.status === 401) $("unlock").hidden = false;
  if (!response.ok) {
    const { error } = await response.json();
    throw new Error(response.status === 401 ? "This server needs its API key." : error.message ?? error);
  }
  return response;
}

async function write(prompt, signal) {
  const response = await call("v1/completions", { prompt, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const passage = marked("", []);
  show([passage]);
  let unread = "";
  for (let part; !(part = await reader.read()).done; ) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each !== "data: [DONE]")) {
      const { choices, error } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      passage.append(choices[0].text);
    }
  }
}

async function rank(query, texts, signal) {
  let ranks;
  if (model.task === "rerank") {
    ranks = await (await call("rerank", { query, texts }, signal)).json();
  } else {
    const [own, ...others] = await (await call("embed", { inputs: [query, ...texts] }, signal)).json();
    ranks = others
      .map((other, index) => ({ index, score: other.reduce((sum, x, i) => sum + x * own[i], 0) }))
      .toSorted((a, b) => b.score - a.score);
  }
  show(bars(ranks.map(({ index, score }) => ({ label: texts[index], score })), (s) => s.toFixed(3)));
}

async function predict(texts, signal) {
  const body = { inputs: texts.length > 1 ? texts : texts[0] };
  if (model.task === "choice") {
    body.inputs = { context: texts[0], question: texts[1], choices: lines(texts[2]) };
  }
  const top = { choice: 100, masks: 5, several: SHOWN_BARS }[model.task];
  show(shown(await (await call("predict", { ...body, top_k: top }, signal)).json(), texts));
}

function show(nodes) {
  $("result").replaceChildren(...nodes);
  $("result").hidden = !nodes.length;
}

function complain(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
}

async function run() {
  clearTimeout(pause);
  running?.abort();
  const { signal } = (running = new AbortController());
  const texts = [...$("fields").querySelectorAll("textarea")].map((field) => field.value);
  const needed = model.task === "choice" ? texts.slice(1) : texts;
  complain();
  $("status").textContent = "";
  if (!needed.every((text) => text.trim())) return show([]);
  const began = performance.now();
  try {
    if (model.task === "generation") await write(texts[0], signal);
    else if (RANKING.includes(model.task)) await rank(texts[0], lines(texts[1]), signal);
    else await predict(texts, signal);
    $("status").textContent = `${Math.round(performance.now() - began)} ms`;
  } catch (error) {
    if (signal.aborted) return;
    show([]);
    complain(error);
  }
}

async function connect() {
  model = await (await call("info")).json();
  complain();
  document.title = $("name").textContent = model.model_id;
  const waits = model.task === "generation";
  $("about").textContent = `${ABOUT[model.task]} ${waits ? "Ctrl+Enter runs it." : "It answers as you type."}`;
  const names = RANKING.includes(model.task) ? ["query", "texts, one on each line"] : model.inputs;
  const fields = names.map((name) => {
    const field = Object.assign(element("textarea", ""), { dir: "auto" });
    field.rows = ["query", "question"].includes(name) ? 1 : 4;
    return element("label", "", name === "choices" ? "choices, one on each line" : name, field);
  });
  $("fields").replaceChildren(...fields);
  $("unlock").hidden = true;
  $("ask").hidden = false;
  fields[0].lastChild.focus();
  $("ask").oninput = () => {
    clearTimeout(pause);
    if (!waits) pause = setTimeout(run, TYPING_PAUSE_MS);
  };
}

for (const [form, act] of [["ask", run], ["unlock", connect]]) {
  $(form).onsubmit = (event) => {
    event.preventDefault();
    act().catch(complain);
  };
}
$("ask").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run();
};
connect().catch(complain);
