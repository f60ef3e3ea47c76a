// One request is under way at a time. When it ends, the next asks for whatever the controls say by then.
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const POLL_MILLISECONDS = 2000;
const FRAMES = Number(ui.blend.max);

let steps = [];
let step; // the checkpoint that is asked for
let busy = false;
let last = {}; // the last request as `key`, with its `answer` or its `error`

async function call(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body };
  const response = await fetch(path, body ? post : {}).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.status === 413) throw new Error("The prompt is too long.");
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error?.message ?? `The server answered ${response.status}.`);
  return answer;
}

// All the frames of a blend come in one answer, so moving its slider asks for nothing.
function request() {
  const truncation = ui.truncation.value ? Number(ui.truncation.value) : null;
  const body = { prompt: ui.prompt.value, seed: Number(ui.seed.value), truncation, step, response_format: "url" };
  if (ui.blend.value === "0") return ["v1/images/generations", JSON.stringify(body)];
  return ["api/interpolations", JSON.stringify({ ...body, other: ui.other.value, frames: FRAMES })];
}

async function update() {
  ui.blend.disabled = !ui.other.value.trim();
  if (ui.blend.disabled) ui.blend.value = 0;
  ui.share.textContent = ui.blend.disabled ? "" : `${(100 * ui.blend.value) / FRAMES}% of the second`;
  if (busy) return;
  const invalid = ui.controls.querySelector(":invalid");
  if (invalid) return show({ error: `${invalid.labels[0].textContent}: ${invalid.validationMessage}` });
  if (!ui.prompt.value.trim()) return show({});
  const [path, body] = request();
  if (last.key === body) return show(last);
  busy = true;
  last = await call(path, body).then(
    (answer) => ({ key: body, prompt: JSON.parse(body).prompt, answer }),
    (error) => ({ key: body, error: error.message }),
  );
  busy = false;
  show(last);
  update();
}

function show({ prompt, answer, error }) {
  ui.notice.textContent = error ?? answer?.warning ?? "";
  ui.frame.classList.toggle("stale", !answer);
  ui.save.hidden = !answer;
  ui.status.textContent = error ? "" : "Type a prompt.";
  if (!answer) return;
  const image = answer.data[Math.min(ui.blend.value, answer.data.length - 1)];
  Object.assign(ui.image, { src: image.url, alt: prompt, hidden: false });
  const words = (prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["image"]).join("-");
  Object.assign(ui.save, { href: image.url, download: `${[...words].slice(0, 50).join("")}_seed${image.seed}.png` });
  ui.status.textContent = `Seed ${image.seed}, step ${image.step.toLocaleString("en")}`;
}

function chooseStep() {
  if (ui.follow.checked) step = steps.at(-1);
  else if (!steps.includes(step)) step = steps.find((kept) => kept > step) ?? steps.at(-1);
  Object.assign(ui.step, { max: steps.length - 1, value: steps.indexOf(step) });
  update();
}

async function poll() {
  try {
    const model = await call("api/model");
    document.title = ui.name.textContent = model.name;
    ui.facts.textContent = `${model.size} × ${model.size} px`;
    ui.truncation.placeholder = model.truncation ?? "none";
    ui.checkpoints.hidden = !model.run;
    steps = model.steps;
    if (last.error) last = {}; // the server may be back
    chooseStep();
  } catch (error) {
    ui.notice.textContent = error.message;
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

ui.step.addEventListener("input", () => {
  ui.follow.checked = false;
  step = steps[ui.step.value];
});
ui.follow.addEventListener("input", chooseStep);
ui.shuffle.addEventListener("click", () => {
  ui.seed.value = Math.floor(Math.random() * 1e6);
  update();
});
ui.controls.addEventListener("input", update);
ui.controls.addEventListener("submit", (event) => event.preventDefault());
poll();
