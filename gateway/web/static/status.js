// Every value goes into the page as a text node. Nothing here parses a string as markup.

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const KEY = "admin-key";
const TONES = { serving: "good", down: "bad", unisolated: "bad" };

const $ = (id) => document.getElementById(id);
const count = (value) => value?.toLocaleString("en") ?? "–";
const clock = (date) => date.toLocaleTimeString("en-GB");

let paused = false;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function titled(made, title) {
  made.title = title;
  return made;
}

function sized(made, share) {
  made.style.width = `${100 * share}%`;
  return made;
}

function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

function meter(label, figures, total, parts) {
  const fills = Object.entries(parts).map(([name, size]) => sized(element("i", name), size / total));
  const caption = element("p", "spread", element("span", "muted", label), figures);
  return element("div", "", caption, element("div", "meter", ...fills));
}

function seats({ seats: total, seats_used: used }) {
  return total && meter("Seats", `${used} of ${total}`, total, { used });
}

function blocks({ blocks: total, blocks_reserved: reserved, blocks_used: used }) {
  const figures = `${count(used)} used, ${count(reserved)} reserved of ${count(total)}`;
  const parts = { used, reserved: Math.max(0, reserved - used) };
  return total && meter("KV blocks", figures, total, parts);
}

function warnings(engine) {
  const { blocks_open_ended: openEnded, foreign_requests: foreign } = engine;
  return [
    engine.leaking && "It has leaked KV blocks and needs a restart.",
    engine.metrics_stale && "Its metrics fail or stand still.",
    foreign && `Requests that bypassed the gateway: ${foreign}`,
    openEnded && `Blocks held by requests without max_tokens: ${count(openEnded)}`,
    engine.restarts && `Restarts: ${engine.restarts}`,
  ].filter(Boolean);
}

function engineCard(engine) {
  const state = element("span", `state ${TONES[engine.state] ?? "warn"}`, engine.state);
  const about = [engine.model, engine.isolation && `isolation: ${engine.isolation}`];
  const pace = `${duration(engine.step_s)} a token, ${duration(engine.chunk_s)} a prompt chunk`;
  const heading = element(
    "div",
    "",
    element("div", "spread", element("h3", "", engine.name), state),
    element("p", "muted", about.filter(Boolean).join(" · ")),
  );
  return element(
    "article",
    "engine card",
    heading,
    engine.problem && element("p", "bad", engine.problem),
    seats(engine),
    blocks(engine),
    engine.blocks && element("p", "muted", pace),
    ...warnings(engine).map((text) => element("p", "warn", text)),
  );
}

const cell = (content, className = "") => element("td", className, content ?? "–");
const laneTag = (lane) => lane && element("span", `tag ${lane}`, lane);

function laneRow({ model, lane, waiting, oldest_wait_s: oldest }) {
  const figures = [count(waiting), duration(waiting ? oldest : null)];
  const cells = figures.map((each) => cell(each, "number"));
  return element("tr", "", cell(model), cell(laneTag(lane)), ...cells);
}

// A record says how long a request was stalled but not when, so prefill and decode share that.
function phases(request) {
  const firstToken = request.ttft_s ?? request.total_s;
  const queue = Math.min(request.queue_s, firstToken);
  const admitted = request.total_s - queue;
  const stalled = Math.min(request.stalled_s, admitted);
  const running = admitted ? 1 - stalled / admitted : 0;
  const decode = (request.total_s - firstToken) * running;
  return { queue, prefill: (firstToken - queue) * running, stalled, decode };
}

// On a linear scale, one long document would make every chat invisible.
function bar(request, longest) {
  if (request.queue_s == null) return "";
  const parts = Object.entries(phases(request)).filter(([, seconds]) => seconds > 0);
  const fills = parts.map(([name, seconds]) => sized(element("i", name), seconds / request.total_s));
  const words = parts.map(([name, seconds]) => `${name} ${duration(seconds)}`).join(", ");
  const made = titled(element("div", "bar", ...fills), words);
  made.role = "img";
  return sized(made, Math.sqrt(request.total_s / longest));
}

function notes(request) {
  if (request.outcome !== "completed") {
    return cell(`${request.status} ${request.outcome}`, request.status >= 500 ? "bad" : "warn");
  }
  const episodes = Object.entries({ ...request.preemptions, failover: request.failovers })
    .filter(([, times]) => times)
    .map(([kind, times]) => `${times} ${kind}${times > 1 ? "s" : ""}`);
  const waited = request.waited_for ? [`waited for ${request.waited_for}`] : [];
  return cell([...waited, ...episodes].join(", "), "muted");
}

function requestRow(request, longest) {
  const tokens = `${count(request.prompt_tokens)} / ${count(request.completion_tokens)}`;
  return element(
    "tr",
    "",
    titled(cell(clock(new Date(request.time)), "muted"), request.request_id),
    cell(request.tenant),
    titled(cell(request.user, "user"), request.user ?? ""),
    titled(cell(request.model), request.engine ?? ""),
    cell(laneTag(request.lane)),
    titled(cell(tokens, "number"), `${count(request.cached_tokens)} cached`),
    cell(duration(request.ttft_s), "number"),
    cell(duration(request.total_s), "number"),
    cell(bar(request, longest)),
    notes(request),
  );
}

function render({ engines, queues, requests }) {
  const longest = Math.max(...requests.map((each) => each.total_s));
  const rows = requests.map((each) => requestRow(each, longest));
  const noRows = element("tr", "", Object.assign(cell("None yet.", "muted"), { colSpan: 10 }));
  const noEngines = element("p", "bad", "No engine has been found.");
  $("engines").replaceChildren(...(engines.length ? engines.map(engineCard) : [noEngines]));
  $("lanes").replaceChildren(...queues.map(laneRow));
  $("requests").replaceChildren(...(rows.length ? rows : [noRows]));
}

function notify(text, tone = "muted") {
  $("notice").textContent = text;
  $("notice").className = tone;
}

function showStatus(shown) {
  $("login").hidden = shown;
  for (const id of ["status", "pause", "forget"]) $(id).hidden = !shown;
}

function forgetKey(reason = "") {
  sessionStorage.removeItem(KEY);
  render({ engines: [], queues: [], requests: [] });
  setPaused(false);
  showStatus(false);
  notify(reason, "bad");
  $("key").focus();
}

function setPaused(value) {
  paused = value;
  $("pause").textContent = paused ? "Resume" : "Pause";
}

async function fetchStatus(key) {
  const headers = { authorization: `Bearer ${key}` };
  try {
    const reply = await fetch("status", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    return { status: reply.status, data: await reply.json() };
  } catch {
    return { status: 0 };
  }
}

async function refresh() {
  const key = sessionStorage.getItem(KEY);
  if (!key || paused) return;
  const { status, data } = await fetchStatus(key);
  if (key !== sessionStorage.getItem(KEY) || paused) return;
  if (status === 401) return forgetKey("That key was refused.");
  $("status").classList.toggle("stale", status !== 200);
  if (status !== 200) return notify("The gateway is not answering. Trying again.", "bad");
  render(data);
  showStatus(true);
  notify("");
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("key").value.trim());
  $("key").value = "";
  refresh();
});
$("pause").addEventListener("click", () => setPaused(!paused));
$("forget").addEventListener("click", () => forgetKey());
if (!sessionStorage.getItem(KEY)) forgetKey();
poll();
