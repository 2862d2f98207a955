const form = document.querySelector("form");
const fields = form.elements;
const byId = (id) => document.getElementById(id);

class Pane {
  constructor(id) {
    const section = byId(id);
    this.output = section.querySelector("pre");
    this.speedLabel = section.querySelector(".speed");
    this.countsLabel = section.querySelector(".counts");
    this.output.textContent = this.countsLabel.textContent = "";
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

async function* streamChunks(body, key, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal,
  });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream ended early.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function fill(pane, request, key, signal) {
  // A new salt keeps the second run from finding the first one's prompt in the cache.
  const salt = crypto.getRandomValues(new Uint32Array(4)).join("-");
  for await (const chunk of streamChunks({ ...request, cache_salt: salt }, key, signal)) {
    const [{ logprobs, finish_reason }] = chunk.choices;
    if (!pane.numSteps) byId("model").textContent = chunk.model;
    if (logprobs) pane.addStep(logprobs.content, finish_reason === "stop");
  }
}

// The two take turns, since side by side they would slow each other down.
async function compare(signal) {
  const [plain, speculating] = [new Pane("plain"), new Pane("speculating")];
  const key = fields.key.value.trim();
  const request = {
    messages: [{ role: "user", content: fields.prompt.value }],
    temperature: fields.temperature.valueAsNumber,
    max_tokens: fields.maxTokens.valueAsNumber,
    seed: fields.seed.valueAsNumber,
    logprobs: true,
    stream: true,
  };
  byId("status").textContent = "Decoding plainly…";
  await fill(plain, { ...request, speculation: false }, key, signal);
  byId("status").textContent = "Speculating…";
  await fill(speculating, { ...request, speculation: true }, key, signal);

  const speedUp = speculating.speed / plain.speed;
  byId("speed-up").textContent = speedUp ? `${speedUp.toFixed(2)}× as fast` : "Too short to time";
  byId("speed-up").classList.toggle("faster", speedUp > 1);
  const isSame = plain.output.textContent === speculating.output.textContent;
  byId("status").textContent = isSame ? "The texts are the same." : "The texts differ.";
}

function setRunning(isRunning) {
  fields.compare.disabled = isRunning;
  fields.stop.disabled = !isRunning;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const run = new AbortController();
  fields.stop.onclick = () => run.abort();
  byId("error").textContent = byId("speed-up").textContent = "";
  setRunning(true);
  try {
    await compare(run.signal);
  } catch (error) {
    byId("status").textContent = run.signal.aborted ? "Stopped." : "";
    byId("error").textContent = run.signal.aborted ? "" : error.message;
  } finally {
    setRunning(false);
  }
});
