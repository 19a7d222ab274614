// One run's samples, by step and reward.
const PAGE = 12;
// Control characters and overrides of the writing direction would hide or reorder text.
const visible = (text) => text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
  (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`);
const score = (value) => (value === null ? "none" : figure(value, 4));

function sample(row) {
  return html("article.sample", {},
    html("b.reward", { title: "reward" }, score(row.reward)),
    html("div", {},
      html("p.prompt", {}, visible(row.prompt)),
      html("p.completion", {}, visible(row.completion)),
      html("div.row.small.soft", {},
        Object.entries(row.parts).map(([name, value]) => html("span.part", {}, `${name} ${score(value)}`)),
        Object.entries({ step: row.step, ...row.facts }).map(([name, value]) => html("span", {}, visible(`${name} ${value}`))))));
}

function samplesOf({ samples }) {
  const steps = [...new Set(samples.rows.map((row) => row.step))].sort((a, b) => b - a);
  if (!steps.length) return [];
  const oninput = () => draw(PAGE);
  const step = select("step", [...steps.map((step) => [step, step]), ["all", "all"]], oninput);
  const order = select("order", [["high", "highest reward"], ["low", "lowest reward"], ["prompt", "prompt"]], oninput);
  const [least, most] = ["least", "most"].map((id) => html("input", { id, type: "number", step: "any", oninput }));
  const words = html("input", { id: "words", type: "search", oninput });
  const list = html("div.card");

  function draw(count) {
    const sign = order.value === "low" ? 1 : -1;
    const rows = samples.rows
      .filter((row) => step.value === "all" || row.step === +step.value)
      .filter((row) => !least.value || (row.reward ?? NaN) >= +least.value)
      .filter((row) => !most.value || (row.reward ?? NaN) <= +most.value)
      .filter((row) => `${row.prompt}\n${row.completion}`.toLowerCase().includes(words.value.toLowerCase()))
      .sort((a, b) => (order.value === "prompt" && a.prompt.localeCompare(b.prompt))
        || (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward));
    fill(list, rows.slice(0, count).map(sample), !rows.length && html("p.soft", {}, "No sample matches."),
      rows.length > count && html("button", { onclick: () => draw(count + 5 * PAGE) }, `Show more of ${rows.length}`));
  }
  draw(PAGE);
  return [
    html("h2", {}, "Samples"),
    html("div.row", {}, html("label", {}, "Step", step), html("label", {}, "Order", order),
      html("label", {}, "Reward from", least), html("label", {}, "to", most), html("label", {}, "Text", words)),
    list,
    html("p.soft.small", {}, `The page holds ${figure(samples.rows.length)} samples from ${steps.length} of `,
      `${figure(samples.steps)} steps. The run's samples folder has all that were kept.`),
  ];
}
