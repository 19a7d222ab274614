// Puts the page together. The curves show every run, and the other sections the chosen one.
function finding({ headline, advice }) {
  const marked = (text) => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
  return html("div", {}, html("b", {}, marked(headline)), html("p.soft", {}, marked(advice)));
}

function tiles({ curves, timing }) {
  const tile = (name, value, note) => html("div.card", {}, html("span.soft", {}, name), html("b", {}, value), html("span.soft.small", {}, note));
  const change = (key, name) => curves[key] && tile(name, figure(curves[key].at(-1)[1]), `from ${figure(curves[key][0][1])} at step ${curves[key][0][0]}`);
  const loss = (pattern, name) => !curves.reward && change(Object.keys(curves).find((key) => pattern.test(key)), name);
  const times = curves.step_seconds?.map((point) => point[1]).sort((a, b) => a - b);
  return html("div.tiles", {},
    change("reward", "Reward"), change("eval/reward", "Held-out reward"), change("kl", "KL"),
    loss(/^[^/]+\/loss$/, "Loss"), loss(/^eval\/.*\/loss$/, "Held-out loss"),
    times && tile("Step time", `${figure((times[times.length >> 1] + times[(times.length - 1) >> 1]) / 2)} s`, "median"),
    timing && timing.idle !== null && tile("Devices idle", percent(timing.idle), "of the time"));
}

function differences() {
  const rows = Object.entries(data.differences).map(([key, values]) => [html("code", {}, key), ...values]);
  return rows.length > 0 && html("details", {}, html("summary", {}, `Settings that differ: ${rows.length}`),
    html("div.card.scroll", {}, table(["Setting", ...runs.map((run) => [dot(run.tone), run.name])], rows)));
}

function show(run) {
  const section = (id) => document.getElementById(id);
  const progress = run.finished ? `finished after step ${run.step}` : `not finished: at step ${run.step} of ${run.steps}`;
  const choice = (each) => html(`button.${each.tone}`, { "aria-pressed": each === run, onclick: () => show(each) }, dot(each.tone), each.name);
  document.title = `${run.name} · chatflow`;
  fill(document.querySelector("header"),
    html("h1", {}, run.name), html("span.soft", {}, present([run.flow, progress]).join(" · ")),
    runs.length > 1 && html("nav.row", {}, runs.map(choice)));
  fill(section("summary"), tiles(run),
    run.bottlenecks.length > 0 && html("div.card.stack", { id: "bottlenecks" }, run.bottlenecks.map(finding)),
    run.warnings.length > 0 && html("div.card.stack.trouble", {}, run.warnings.map(finding)),
    differences());
  fill(section("timing"), timingOf(run));
  fill(section("samples"), samplesOf(run));
}

fill(document.getElementById("curves"), curves());
show(runs[0]);
