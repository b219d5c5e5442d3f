// One episode: its reward, how it ended, and its conversation.

const PREVIEW_CHARACTERS = 300;
const BLANK_CHARACTERS = 40;
const INVISIBLE = /^[\p{White_Space}\p{Default_Ignorable_Code_Point}]*$/u;
const ESCAPES = { " ": " ", "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const STOP_LABELS = { max_turns: "out of turns", max_context: "out of context" };

const picturesOf = (episode) => episode.attachments.filter(([, kind]) => kind === "picture");
const otherAttachmentsOf = (episode) =>
  episode.attachments.filter(([, kind]) => kind !== "picture");
// A message is its role and its pieces. A piece is the number of a text, a list with that of a
// picture, or a string with a remark of the report's own.
const isPicture = (piece) => Array.isArray(piece);
const textsIn = (pieces) => pieces.filter(isNumber).map((number) => data.strings[number]);
const textsOf = (messages) => messages.flatMap(([, ...pieces]) => textsIn(pieces));
const rewardLabel = ({ reward }) => (isNumber(reward) ? `reward ${figure(reward)}` : "unscored");

// An environment ends normally on a reply that ran into the token limit, so `stop` does not say it.
function endingsOf(episode) {
  const stop = STOP_LABELS[episode.stop] ?? String(episode.stop);
  if (!episode.cut_off) return [stop];
  return episode.stop === "terminated" ? ["cut off"] : ["cut off", stop];
}

function outcomesOf(episode) {
  return isNumber(episode.reward) ? endingsOf(episode) : [...endingsOf(episode), "unscored"];
}

// The texts that the episode itself holds, without any label of the page.
function searchableTexts(episode) {
  episode.texts ??= [
    episode.error ?? "",
    ...otherAttachmentsOf(episode).flatMap(([, , ...pieces]) => textsIn(pieces)),
    ...episode.branches.flatMap(([, messages]) => textsOf(messages)),
  ];
  return episode.texts;
}

function advantageLabel({ advantage }) {
  return isNumber(advantage) ? `advantage ${signed(advantage)}` : "";
}

function attachmentLine([name, , ...pieces], search) {
  const show = (piece) => (isNumber(piece) ? search.marked(data.strings[piece]) : piece);
  return make("div", "quiet attachment", `${name}: `, pieces.flatMap(show));
}

function figuresOf(episode) {
  const entries = (values) => Object.entries(values ?? {});
  const pairs = [...entries(episode.rewards), ...entries(episode.metrics)];
  const figures = pairs.map(([name, value]) => `${name} ${figure(value)}`);
  for (const [role, value] of entries(episode.role_rewards)) {
    figures.push(`${role} gets ${signed(value)}`);
  }
  if (episode.turn_advantages) {
    figures.push(`advantage by turn ${episode.turn_advantages.map(signed).join(", ")}`);
  }
  if (episode.tokens) figures.push(counted(episode.tokens, "token"));
  return figures;
}

function image(number, name = "A picture") {
  const element = make("img");
  element.src = data.strings[number];
  element.alt = name;
  return element;
}

const attachedImage = ([name, , number]) => image(number, name);

// What stands for a message that would be a blank box, or null if it has something to see.
function blankRemark(pieces) {
  const text = textsIn(pieces).join("");
  if (!pieces.every(isNumber) || !INVISIBLE.test(text)) return null;
  if (text === "") return "(empty)";
  const characters = [...text];
  const escape = (character) => {
    return ESCAPES[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;
  };
  const start = characters.slice(0, BLANK_CHARACTERS).map(escape).join("");
  const rest = characters.length > BLANK_CHARACTERS ? "…" : "";
  return `(only white space, ${counted(characters.length, "character")}: "${start}${rest}")`;
}

function messageBlock([role, ...pieces], search) {
  const show = (piece) => {
    if (isPicture(piece)) return image(piece[0]);
    if (isNumber(piece)) return make("pre", "", search.marked(data.strings[piece]));
    return make("pre", "remark", piece);
  };
  const remark = blankRemark(pieces);
  const content = make("div", "", remark ? show(remark) : pieces.map(show));
  const element = make("div", "message", make("small", "", role), content);
  element.dataset.role = role;
  return element;
}

// The messages that every branch of these episodes starts with, before the model's first reply.
function sharedPrompt(episodes) {
  const branches = episodes.flatMap((episode) => episode.branches.map(([, messages]) => messages));
  const isShared = (message, index) =>
    (index < episodes[0].prompt || ["system", "user"].includes(message[0])) &&
    branches.every((branch) => JSON.stringify(branch[index]) === JSON.stringify(message));
  const end = branches[0].findIndex((message, index) => !isShared(message, index));
  return end < 0 ? branches[0] : branches[0].slice(0, end);
}

function branchTitle(episode, index) {
  const [role] = episode.branches[index];
  const parts = [`Branch ${index + 1} of ${episode.branches.length}`];
  if (role) parts.push(role);
  const advantage = episode.role_advantages?.[role];
  if (role && isNumber(advantage)) parts.push(`advantage ${figure(advantage)}`);
  return parts.join(", ");
}

// `skip` messages of each branch are shown elsewhere. Of an agent's branches, the last one is
// open, and those in which the search found something.
function conversation(episode, search, { skip = 0, openAll = false }) {
  const blocks = (messages) => messages.map((message) => messageBlock(message, search));
  const branches = episode.branches.map(([, messages]) => messages.slice(skip));
  const isPlain = branches.length === 1 && !episode.branches[0][0];
  if (isPlain) return make("div", "conversation", blocks(branches[0]));
  const folds = branches.map((messages, index) => {
    const title = make("summary", "", branchTitle(episode, index));
    const fold = make("details", "branch", title, blocks(messages));
    fold.open = openAll || index === branches.length - 1 || search.findsAnyIn(textsOf(messages));
    return fold;
  });
  return make("div", "conversation", folds);
}

function scoreLine(episode) {
  const reward = make("b", "reward", rewardLabel(episode));
  const advantage = make("span", direction(episode.advantage), advantageLabel(episode));
  return make("span", "", reward, " ", advantage);
}

// Everything about an episode but its score and its conversation.
function episodeFacts(episode, search) {
  const endings = endingsOf(episode).map((ending) => {
    return make("span", ending === "terminated" ? "ending" : "ending unusual", ending);
  });
  const figures = figuresOf(episode).flatMap((text) => [" ", make("span", "figure", text)]);
  return make(
    "div",
    "facts",
    picturesOf(episode).map(attachedImage),
    make("div", "quiet", endings, figures),
    episode.error ? make("div", "error", search.marked(episode.error)) : [],
    otherAttachmentsOf(episode).map((entry) => attachmentLine(entry, search)),
  );
}

// One of the `episodes` that are shown side by side, below the `skip` messages that they share.
// One that the filters reject keeps its place and its score, which the others are compared with.
function episodeCard(episode, episodes, skip, filter) {
  const open = button("link open", "Open", () => openDialog(episodes, episode, filter.search));
  open.title = "Open the whole conversation at full width";
  const head = make("div", "head", scoreLine(episode), open);
  if (!filter.matches(episode)) {
    return make("article", "filtered", head, make("div", "quiet", "Hidden by the filters"));
  }
  const card = make("article", "episode", head, runLabelIfSeveral(episode.run));
  card.append(episodeFacts(episode, filter.search), conversation(episode, filter.search, { skip }));
  card.dataset.advantage = direction(episode.advantage);
  return card;
}

// The pieces of the task's question, which comes after any worked examples in the prompt.
function firstQuestion(episode) {
  const [, messages] = episode.branches[0];
  const prompt = messages.slice(0, episode.prompt);
  const examplesEnd = prompt.findLastIndex(([role]) => role === "assistant");
  const question = messages.slice(examplesEnd + 1).find(([role]) => role === "user");
  return question ? question.slice(1) : [];
}

function promptPreview(episode) {
  return textsIn(firstQuestion(episode)).join(" ").slice(0, PREVIEW_CHARACTERS);
}

function taskLabel({ env, task_id }, search) {
  return make("span", "quiet", `${env} · `, search.markedId(String(task_id)));
}

function runLabel({ name, family }) {
  const swatch = make("i", "swatch");
  swatch.style.background = colourOf(family);
  return make("span", "run-name quiet", swatch, name);
}

const runLabelIfSeveral = (run) => (data.runs.length > 1 ? runLabel(run) : "");

// The best episode comes first, and unscored ones come last.
function ranked(episodes) {
  const rewardOf = (episode) => episode.reward ?? -Number.MAX_VALUE;
  return [...episodes].sort((a, b) => rewardOf(b) - rewardOf(a));
}
