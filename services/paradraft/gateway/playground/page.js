const WITHOUT_DRAFTER = "Without one, drafts can only repeat earlier text.";
const SPECULATION_OFF = {
  no_drafter: "This server has no drafter",
  drafter_unavailable: "The drafter is down or late",
  load: "The drafter is paused, since the server is busy",
  low_acceptance: "The drafter is paused, since few of its drafts were accepted",
  lookup_suffices: "The drafter is paused, since it added little",
  slow_drafter: "The drafter is paused, since it cost more time than it saved",
};

const form = document.querySelector("form");
const fields = form.elements;
const byId = (id) => document.getElementById(id);

class Pane {
  constructor(id) {
    const section = byId(id);
    this.output = section.querySelector("pre");
    this.speedLabel = section.querySelector(".speed");
    this.countsLabel = section.querySelector(".counts");
    this.cutLabel = section.querySelector(".cut");
    this.cutLabel.hidden = true;
    this.output.textContent = this.countsLabel.textContent = "";
    this.output.parentElement.scrollTop = 0;
    this.speedLabel.textContent = "–";
    this.decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    this.numTokens = this.numSteps = 0;
  }

  // A chunk is one step of the verifier, so all its tokens but the last are accepted drafts.
  addStep(tokens, endsWithStopToken) {
    const accepted = this.decode(tokens.slice(0, -1));
    if (accepted) {
      const mark = document.createElement("mark");
      mark.textContent = accepted;
      this.output.append(mark);
    }
    if (!endsWithStopToken) this.output.append(this.decode(tokens.slice(-1)));
    this.count(tokens.length);
  }

  // The decoder holds half a character back until a later token completes it.
  decode(tokens) {
    const bytes = Uint8Array.from(tokens.flatMap((token) => token.bytes));
    return this.decoder.decode(bytes, { stream: true });
  }

  // The clock starts after the first step, whose time goes to the prompt.
  count(numTokens) {
    const now = performance.now();
    this.numTokens += numTokens;
    this.numSteps += 1;
    this.first ??= { time: now, numTokens };
    const seconds = (now - this.first.time) / 1000;
    if (this.numSteps > 1 && seconds > 0) {
      this.speed = (this.numTokens - this.first.numTokens) / seconds;
      this.speedLabel.textContent = this.speed.toFixed(1);
    }
    this.countsLabel.textContent =
      `${counted(this.numTokens, "token")} in ${counted(this.numSteps, "step")}`;
  }
}

function counted(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

// Pasting brings quotes, spaces and invisible characters along.
function apiKey() {
  const visible = fields.key.value.replace(/\p{C}/gu, "").trim();
  return visible.replace(/^[\p{Quotation_Mark}`](.*)[\p{Quotation_Mark}`]$/u, "$1").trim();
}

// A header holds bytes, and the server reads a key's as UTF-8.
function authorization() {
  const bytes = String.fromCharCode(...new TextEncoder().encode(apiKey()));
  return bytes ? { authorization: `Bearer ${bytes}` } : {};
}

function explainWrongKey() {
  if (!apiKey()) return "This server needs an API key. Enter it above.";
  const isOdd = /[^!-~]|["'`]/.test(apiKey());
  const hint = isOdd ? " It has a quote, a space or an unusual character in it." : "";
  return `The server does not know this API key.${hint}`;
}

async function explainRefusal(response) {
  const { status } = response;
  const message = (await response.json().catch(() => null))?.error?.message;
  if (!message) {
    return `The reply (HTTP ${status}) is not Paradraft's. Check the server and any proxy before it.`;
  }
  if (status === 401) return explainWrongKey();
  if (status === 403) return `The server does not take requests from this page. ${message}`;
  if (status === 503) return `The server cannot answer now, so try again soon. ${message}`;
  return `The server ${status < 500 ? "refused the request" : "failed"}. ${message}`;
}

function fail(message) {
  throw new Error(message);
}

function parseChunk(data) {
  try {
    return JSON.parse(data);
  } catch {
    fail("The answer arrived garbled. Check any proxy before the server.");
  }
}

async function* streamChunks(body, headers, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", ...headers },
    body: JSON.stringify(body),
    signal,
  }).catch(() => fail("The server cannot be reached. Check that it runs, and your connection."));
  const isStream = response.headers.get("content-type")?.startsWith("text/event-stream");
  if (!response.ok || !isStream) fail(await explainRefusal(response));

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) fail("The connection was lost before the answer was complete.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = parseChunk(data);
      if (chunk.error) fail(`The server broke off the answer. ${chunk.error.message}`);
      yield chunk;
    }
  }
}

async function fill(pane, request, headers, signal) {
  // A new salt keeps the second run from finding the first one's prompt in the cache.
  const salt = crypto.getRandomValues(new Uint32Array(4)).join("-");
  for await (const chunk of streamChunks({ ...request, cache_salt: salt }, headers, signal)) {
    const [{ logprobs, finish_reason }] = chunk.choices;
    if (!pane.numSteps) byId("model").textContent = chunk.model;
    if (logprobs) pane.addStep(logprobs.content, finish_reason === "stop");
    if (finish_reason === "length") pane.cutLabel.hidden = false;
  }
}

// The two take turns, since side by side they would slow each other down.
async function compare(signal) {
  const [plain, speculating] = [new Pane("plain"), new Pane("speculating")];
  const headers = authorization();
  const request = {
    messages: [{ role: "user", content: fields.prompt.value }],
    temperature: fields.temperature.valueAsNumber,
    max_tokens: fields.maxTokens.valueAsNumber,
    seed: fields.seed.valueAsNumber,
    logprobs: true,
    stream: true,
  };
  byId("status").textContent = "Decoding plainly…";
  await fill(plain, { ...request, speculation: false }, headers, signal);
  byId("status").textContent = "Speculating…";
  await fill(speculating, { ...request, speculation: true }, headers, signal);

  const speedUp = speculating.speed / plain.speed;
  byId("speed-up").textContent = speedUp ? `${speedUp.toFixed(2)}× as fast` : "Too short to time";
  const hasDrafted = speculating.numTokens > speculating.numSteps;
  byId("speed-up").classList.toggle("faster", hasDrafted && speedUp > 1);
  const isSame = plain.output.textContent === speculating.output.textContent;
  byId("status").textContent = isSame ? "The texts are the same." : "The texts differ.";
  if (!hasDrafted) byId("status").append(" No draft was accepted.");
}

async function showDrafterState() {
  const metrics = await fetch("metrics").then((response) => response.text()).catch(() => "");
  const gauges = [...metrics.matchAll(/^paradraft:speculation_off\{.*reason="(\w+)".*\} (\d)/gm)];
  const notes = Object.entries(SPECULATION_OFF).flatMap(([reason, note]) => {
    const replicas = gauges.filter(([, name]) => name === reason);
    const numOff = replicas.filter(([, , value]) => value === "1").length;
    const where = numOff < replicas.length ? ` (on ${numOff} of ${replicas.length} replicas)` : "";
    return numOff ? `${note}${where}.` : [];
  });
  byId("drafter").textContent = notes.length ? [...notes, WITHOUT_DRAFTER].join(" ") : "";
}

// A button that is really disabled would drop the keyboard's focus.
function setRunning(isRunning) {
  fields.compare.setAttribute("aria-disabled", isRunning);
  fields.stop.setAttribute("aria-disabled", !isRunning);
}

let run = null;

fields.stop.addEventListener("click", () => run?.abort());

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (run) return;
  run = new AbortController();
  byId("error").textContent = byId("speed-up").textContent = "";
  setRunning(true);
  document.querySelector("main").scrollIntoView({ block: "nearest" });
  try {
    await compare(run.signal);
  } catch (error) {
    byId("status").textContent = run.signal.aborted ? "Stopped." : "";
    byId("error").textContent = run.signal.aborted ? "" : error.message;
  } finally {
    run = null;
    setRunning(false);
    showDrafterState(); // the server finds a drafter gone only by asking it
  }
});

showDrafterState();
