const ids = ["filters", "run", "kind", "text", "count", "question"];
const [filters, run, kind, text, count, question] = ids.map((id) => document.getElementById(id));

function filter(event) {
  const wanted = text.value.toLowerCase();
  const holds = (element) => element.textContent.toLowerCase().includes(wanted);
  let shown = 0;
  for (const group of document.querySelectorAll(".group")) {
    const inRun = !run.value || group.dataset.run === run.value;
    const inPrompt = holds(group.querySelector(".prompt"));
    const before = shown;
    for (const rollout of group.querySelectorAll(".rollout")) {
      rollout.hidden = !(inRun && rollout.matches(kind.value) && (inPrompt || holds(rollout.querySelector("pre"))));
      shown += !rollout.hidden;
    }
    group.hidden = shown === before;
    if (event) group.open = wanted !== "" || kind.value !== "*" || before === 0;
  }
  count.textContent = `${shown} shown`;
}

// With no run pressed, all are shown.
function pickOut(button) {
  button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
  const picked = [...document.querySelectorAll('#legend [aria-pressed="true"]')].map((each) => each.value);
  const isOther = (index) => picked.length > 0 && !picked.includes(index);
  for (const line of document.querySelectorAll("[data-line]")) line.classList.toggle("faded", isOther(line.dataset.line));
  for (const part of document.querySelectorAll("[data-of]")) {
    part.hidden = isOther(part.dataset.of);
    if (part.matches("details") && picked.includes(part.dataset.of)) part.open = true;
  }
}

function showQuestion() {
  document.querySelectorAll(".question").forEach((each, index) => (each.hidden = index !== question.selectedIndex));
}

// In a notebook's frame, a link to "#id" would load the notebook's own address.
function jump(event) {
  event.preventDefault();
  const heading = document.getElementById(event.target.getAttribute("href").slice(1));
  scrollBy(0, heading.getBoundingClientRect().top - document.querySelector("nav").offsetHeight - 8);
}

for (const link of document.querySelectorAll("nav a")) link.addEventListener("click", jump);
for (const button of document.querySelectorAll("#legend button")) button.addEventListener("click", () => pickOut(button));
if (question) {
  question.addEventListener("input", showQuestion);
  addEventListener("pageshow", showQuestion); // a browser may restore the choice on reloading
}
if (filters) {
  filters.addEventListener("input", filter);
  filter();
}
