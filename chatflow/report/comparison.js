// How the runs differ: in their settings, and on each held-out set, with the prompts that changed most side by side.
const UNFOLDED = 2; // prompts of each comparison
const signed = (value) => `${value > 0 ? "+" : ""}${figure(value)}`;

// The mean and its interval beside 0. All comparisons on one set share a scale.
function intervalBar({ set, mean, interval }) {
  const ends = data.comparison.results.filter((each) => each.set === set).flatMap((each) => each.interval ?? []);
  const reach = 1.1 * Math.max(...ends.map(Math.abs));
  const x = (value) => `${50 + (50 * value) / reach}%`;
  return svg("svg.interval", { "aria-hidden": true },
    svg("line.axis", { x1: 0, x2: "100%", y1: 10, y2: 10 }), svg("line.zero", { x1: "50%", x2: "50%", y1: 0, y2: 20 }),
    svg("text", { x: "50%", y: 33, "text-anchor": "middle" }, "0"),
    svg("line.span", { x1: x(interval[0]), x2: x(interval[1]), y1: 10, y2: 10 }), svg("circle", { cx: x(mean), cy: 10, r: 5 }));
}

function changedPrompt({ prompt, difference, sides }, names) {
  const side = ({ mean, scored, sample }, index) => html("div.side", {},
    html("p.small", {}, runLabel(runs.find((run) => run.name === visible(names[index]))), " ", html("b", {}, score(mean)),
      scored > 1 && html("span.soft", {}, ` is the mean of ${scored} samples. This one, the nearest to it, scored ${score(sample.reward)}.`)),
    answerOf(sample), factsOf(sample, {}));
  return html("article.change", {},
    html("div.score", {}, html("b", {}, signed(difference))),
    html("div", {}, promptOf(prompt), imagesOf(sides[0].sample.images), html("div.sides", {}, sides.map(side))));
}

function result(each) {
  const prompts = each.prompts.map((prompt) => changedPrompt(prompt, each.runs));
  return html("div.card.stack.result", { "data-set": each.set },
    html("h3", {}, visible(each.title)),
    html("div.pair", {}, html("div", {}, html("b.verdict", {}, visible(each.verdict)), html("p.figures", {}, each.figures)), each.interval && intervalBar(each)),
    each.cautions.length > 0 && html("div", {}, each.cautions.map((text) => html("p.caution", {}, visible(text)))),
    prompts.length > 0 && html("div", {},
      html("p.soft", {}, `The prompts that changed most, of ${whole(each.changed)} that changed:`),
      prompts.slice(0, UNFOLDED),
      prompts.length > UNFOLDED && html("details", {}, html("summary", {}, `${prompts.length - UNFOLDED} more`), prompts.slice(UNFOLDED))));
}

function differences() {
  const value = (text) => (text === null ? html("span.soft", {}, "not set") : visible(text));
  const rows = Object.entries(data.differences).map(([key, values]) => [html("code", {}, breakable(key)), ...values.map(value)]);
  return html("details", { id: "differences", ...(rows.length <= 12 && { open: "" }) },
    html("summary", {}, `Settings that differ: ${rows.length}`),
    html("div.card.stack", {},
      rows.length > 0 ? scrolling("Settings that differ", table(["Setting", ...runs.map(runLabel)], rows)) : html("p.soft", {}, "None."),
      data.masked.length > 0 && html("p.soft.small", {}, `Masked as secrets, so they may differ too: ${data.masked.join(", ")}.`)));
}

function comparison() {
  return isSeveral && [
    html("h2", {}, "Comparison"),
    differences(),
    data.comparison && html("div", {}, data.comparison.notes.map((note) => html("p.soft.note", {}, visible(note)))),
    data.comparison?.results.map(result),
  ];
}
