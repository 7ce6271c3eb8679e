const [run, kind, text, count] = ["run", "kind", "text", "count"].map((id) => document.getElementById(id));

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

document.getElementById("filters").addEventListener("input", filter);
filter();
