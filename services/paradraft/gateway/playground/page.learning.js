const LEARNING_REFRESH_MS = 3000;
const LEARNING_TIMEOUT_MS = 5000;
const TYPING_PAUSE_MS = 400;
const TRAINER_STATES = {
  absent: "No trainer is running",
  waiting: "The trainer waits for more requests",
  pinned: "This version is pinned",
  answering: "The model is answering general prompts",
  training: "A candidate is in training",
  yielding: "The trainer gives way to requests",
  failing: "The trainer has failed, and will try again",
};

function showLearning({ version, learned_from, trainer, stored, history }) {
  const section = byId("learning");
  section.hidden = false;
  section.querySelector("h2").textContent = `Learned version ${version}`;
  byId("learned-from").textContent = version
    ? `From ${counted(learned_from.requests, "request")} and ${counted(learned_from.tokens, "token")}`
    : "This drafter has learned from no request";
  byId("trainer").textContent =
    `${TRAINER_STATES[trainer]}. ${counted(stored.requests, "request")} stored`;
  plotHistory(section.querySelector("svg"), history);
}

function plotHistory(svg, history) {
  svg.replaceChildren();
  const add = (tag, attributes, text = "") => {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
  };
  if (!history.length) return add("text", { x: 16, y: 28 }, "No drafts yet");

  const [left, right, top, bottom] = [40, svg.clientWidth - 24, 24, svg.clientHeight - 28];
  const [first, last] = [history[0].time, history.at(-1).time];
  const highest = Math.max(2, ...history.map((point) => Math.ceil(point.accepted_length)));
  const xOf = (time) => left + ((right - left) * (time - first)) / Math.max(1, last - first);
  const yOf = (length) => bottom - ((bottom - top) * (length - 1)) / (highest - 1);
  const clock = (time) => new Date(1000 * time).toLocaleString();

  for (let length = 1; length <= highest; length += Math.ceil(highest / 6)) {
    add("line", { x1: left, x2: right, y1: yOf(length), y2: yOf(length) });
    add("text", { x: 16, y: yOf(length) + 4 }, length);
  }
  add("text", { x: left, y: bottom + 20 }, clock(first));
  if (last > first) add("text", { x: right, y: bottom + 20, "text-anchor": "end" }, clock(last));
  history.forEach(({ time, version, accepted_length }, index) => {
    const x = xOf(time);
    if (index && version !== history[index - 1].version) {
      add("line", { class: "change", x1: x, x2: x, y1: top, y2: bottom });
      add("text", { x, y: top - 8, "text-anchor": "middle" }, `v${version}`);
    }
    add("circle", { cx: x, cy: yOf(accepted_length), r: 3 });
  });
}

let learningTimer;

// It stops for a server that does not learn, and otherwise waits out a missing key or a restart.
async function followLearning() {
  const ownTimer = learningTimer;
  const options = { headers: authorization(), signal: AbortSignal.timeout(LEARNING_TIMEOUT_MS) };
  const reply = await fetch("learning", options).then((response) => response.json()).catch(() => {});
  if (learningTimer !== ownTimer) return; // the key has changed since
  if (reply?.learning) showLearning(reply.learning);
  else byId("learning").hidden = true;
  if (reply?.learning !== null) learningTimer = setTimeout(followLearning, LEARNING_REFRESH_MS);
}

fields.key.addEventListener("input", () => {
  byId("learning").hidden = true;
  clearTimeout(learningTimer);
  learningTimer = setTimeout(followLearning, TYPING_PAUSE_MS);
});

followLearning();
