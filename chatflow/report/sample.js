// One sample: its prompt, its completion or turns, and how it was scored.
const score = (value) => (value === null ? "none" : figure(value, 4));
const promptOf = (text) => html("p.prompt", {}, visible(text));

const labelled = (kind, label, text) => html(`p.${kind}`, {}, label && html("b.soft", {}, visible(`${label}: `)), visible(text));
const turnsOf = (turns) => turns.map(([kind, speaker, text]) => (kind === "images" ? imagesOf(text.split(" ")) : labelled(`turn.${kind}`, speaker, text)));

// JPEG files in base64, by the digests of their images. Files of samples hold them, and so do compared samples.
const thumbnails = new Map([
  ...data.runs.flatMap((run) => run.samples).flatMap((source) => source.files),
  ...(data.comparison?.results ?? []).flatMap((each) => each.prompts).flatMap((each) => each.sides).map((side) => side.sample),
].flatMap((holder) => Object.entries(holder.thumbnails ?? {})));

function imagesOf(digests) {
  const image = (digest) => (thumbnails.has(digest)
    ? html("img", { src: `data:image/jpeg;base64,${thumbnails.get(digest)}`, alt: `Image ${digest.slice(0, 8)}`, title: digest })
    : html("span.soft.small", { title: digest }, "no thumbnail"));
  return digests && html("div.images", {}, digests.map(image));
}

// Each further branch shows only what follows the messages that it shares with an earlier one.
function branchesOf({ turns, branches, branch_count: count }) {
  const branch = (title, shown) => html("details.branch", { open: "" }, html("summary.small", {}, title), turnsOf(shown));
  const origin = ({ source, shared }) => (shared ? `after the first ${shared > 1 ? counted(shared, "message") : "message"} of branch ${source}` : "a new conversation");
  return [
    branch(`Branch 0, the first of ${whole(count)}`, turns),
    branches.map((each, at) => {
      const lacking = each.index - (branches[at - 1]?.index ?? 0) - 1;
      return [
        lacking > 0 && html("p.turn.note", {}, `[… ${whole(lacking)} more ${lacking > 1 ? "branches" : "branch"} …]`),
        branch(`Branch ${each.index}, ${origin(each)}`, each.turns),
      ];
    }),
  ];
}

function answerOf(row) {
  return [
    row.branches ? branchesOf(row) : row.turns && turnsOf(row.turns),
    !row.turns && html("p.completion", {}, visible(row.completion)),
    Object.entries(row.reasons).map(([name, text]) => labelled("reason", name, text)),
  ];
}

function factsOf(row, facts) {
  return html("div.row.small.soft.facts", {},
    Object.entries(row.parts).map(([name, value]) => html("span.part", {}, visible(`${name} ${score(value)}`))),
    Object.entries(facts).map(([name, value]) => html("span", {}, visible(`${name} ${value}`))));
}

// Its place among all the scored samples of its step, whether the page holds those or not.
function rankOf(row, { scored }) {
  if (!row.rank) return "unscored";
  const [place, end] = row.rank <= scored / 2 ? [row.rank, "lowest"] : [scored + 1 - row.rank, "highest"];
  const suffix = { one: "st", two: "nd", few: "rd", other: "th" }[new Intl.PluralRules("en", { type: "ordinal" }).select(place)];
  return `${place > 1 ? `${whole(place)}${suffix} ` : ""}${end} of ${whole(scored)}`;
}

function sample(row, file) {
  return html("article.sample", { tabindex: -1 },
    html("div.score", {}, html("b.reward", {}, score(row.reward)), html("span.rank.soft.small", {}, rankOf(row, file))),
    html("div", {}, promptOf(row.prompt), imagesOf(row.images), answerOf(row), factsOf(row, { step: file.step, ...row.facts })));
}

const turnTexts = (row) => [row, ...(row.branches ?? [])].flatMap((each) => each.turns ?? []).filter(([kind]) => kind !== "images").map(([kind, speaker, text]) => (kind === "call" ? `${speaker} ${text}` : text));
const searchedText = (row) => [row.prompt, row.completion, ...turnTexts(row), ...Object.values(row.reasons)].join("\n").toLowerCase();
