
const GROUPS_AT_ONCE = 12;
const STRIPS = 8;
const PICTURES_IN_A_STRIP = 16;

const byId = (id) => document.getElementById(id);
const figure = (value) => (typeof value === "number" ? String(Number(value.toFixed(3))) : "none");
const distinct = (episodes, field) => [...new Set(episodes.map((episode) => episode[field]))];
const pictureOf = (episode) => episode.attachments.find(([, kind]) => kind === "picture");

function gather(episodes, keyOf) {
  const groups = new Map();
  for (const episode of episodes) {
    const key = keyOf(episode);
    groups.has(key) ? groups.get(key).push(episode) : groups.set(key, [episode]);
  }
  return [...groups.values()];
}

// Up to `count` of the items, evenly spaced, with the first and the last.
function spaced(items, count) {
  if (items.length <= count) return items;
  return Array.from({ length: count }, (_, n) => items[Math.round((n * (items.length - 1)) / (count - 1))]);
}

function image([name, , number]) {
  return Object.assign(make("img"), { src: "data:image/png;base64," + data.strings[number], alt: name });
}

function message([role, number]) {
  const element = make("div", "message", make("small", "", role), make("pre", "", data.strings[number]));
  element.dataset.role = role;
  return element;
}

function episodeCard(episode, shared) {
  const { advantage, reward } = episode;
  const pairs = (values) => Object.entries(values ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
  const card = make("article", `episode ${advantage > 0 ? "up" : advantage < 0 ? "down" : ""}`);
  card.append(...episode.attachments.filter(([, kind]) => kind === "picture").map(image));
  card.append(make("b", "reward", reward === null ? "unscored" : `reward ${figure(reward)}`), " ");
  if (advantage !== null) card.append(make("span", "advantage", `advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`));
  card.append(make("div", "quiet", [...pairs(episode.rewards), ...pairs(episode.metrics), episode.stop].join(" · ")));
  if (episode.error) card.append(make("div", "error", episode.error));
  for (const [name, kind, number] of episode.attachments.filter(([, kind]) => kind !== "picture")) {
    card.append(make("div", "quiet", `${name}: ${data.strings[number]}${kind === "text" ? "" : " (not shown)"}`));
  }
  card.append(...conversations(episode, shared));
  return card;
}

// An agent's earlier branches are folded, above the branch of its last call.
function conversations(episode, shared) {
  const last = episode.messages.slice(shared).map(message);
  if (!episode.branches?.length) return last;
  const title = (role, index) => {
    const advantage = episode.role_advantages[role];
    const ofRole = role ? `, ${role}` + (advantage === undefined ? "" : `, advantage ${figure(advantage)}`) : "";
    return make("summary", "", `Branch ${index + 1} of ${episode.branches.length + 1}${ofRole}`);
  };
  const earlier = episode.branches.map(([role, messages], index) =>
    make("details", "branch", title(role, index), ...messages.map(message)),
  );
  const current = make("details", "branch", title(episode.role, earlier.length), ...last);
  current.open = true;
  return [...earlier, current];
}

// What all members were told before any of them replied is shown once, above them.
function groupCard(members) {
  const [{ env, task_id, step, messages }] = members;
  const told = ([role, number], n) =>
    ["system", "user"].includes(role) && members.every((member) => member.messages[n]?.[1] === number);
  const differs = messages.findIndex((entry, n) => !told(entry, n));
  const shared = differs < 0 ? messages.length : differs;
  const ranked = [...members].sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  return make(
    "div",
    "group card",
    make("h3", "", `Step ${step} `, make("span", "quiet", `${env} · ${task_id}`)),
    ...messages.slice(0, shared).map(message),
    make("div", "members", ...ranked.map((episode) => episodeCard(episode, shared))),
  );
}

function strip(episodes) {
  const button = make("button", "", `Step ${episodes[0].step}`);
  button.addEventListener("click", () => {
    byId("step").value = episodes[0].step;
    show();
    byId("episodes").scrollIntoView();
  });
  const figures = spaced(episodes, PICTURES_IN_A_STRIP).map((episode) => {
    const captions = [figure(episode.reward), episode.task_id].map((text) => make("figcaption", "", text));
    return Object.assign(make("figure", "", image(pictureOf(episode)), ...captions), { title: episode.task_id });
  });
  return make("div", "strip", button, ...figures);
}

function matches(episode) {
  const [env, least, most, words] = ["env", "least", "most", "words"].map((id) => byId(id).value);
  const messages = [episode.messages, ...(episode.branches ?? []).map(([, branch]) => branch)].flat();
  const has = (text) => text.toLowerCase().includes(words.toLowerCase());
  return (
    (env === "" || episode.env === env) &&
    (least === "" || (episode.reward !== null && episode.reward >= Number(least))) &&
    (most === "" || (episode.reward !== null && episode.reward <= Number(most))) &&
    (words === "" || has(String(episode.task_id)) || messages.some(([, number]) => has(data.strings[number])))
  );
}

let ofRun = [];
let waiting = [];

function showMore() {
  byId("groups").append(...waiting.splice(0, GROUPS_AT_ONCE).map(groupCard));
  byId("more").hidden = waiting.length === 0;
}

// The pictures span the run, whichever step is chosen.
function show() {
  const matching = ofRun.filter(matches);
  const pictured = gather(matching.filter(pictureOf), (episode) => episode.step);
  byId("strips").replaceChildren(...spaced(pictured, STRIPS).map(strip));
  byId("pictures").hidden = byId("to-pictures").hidden = pictured.length === 0;
  const step = byId("step").value;
  const chosen = matching.filter((episode) => step === "" || episode.step === Number(step));
  byId("count").textContent = `${chosen.length} of ${ofRun.length} episodes`;
  waiting = gather(chosen, (episode) => `${episode.step} ${episode.group}`).sort((a, b) => b[0].step - a[0].step);
  byId("groups").replaceChildren();
  showMore();
}

function chooseRun() {
  ofRun = data.episodes.filter((episode) => episode.run === Number(byId("run").value));
  for (const id of ["env", "step"]) {
    byId(id).replaceChildren(new Option("all", ""), ...distinct(ofRun, id).map((value) => new Option(value, value)));
  }
  show();
}

byId("run").append(...data.runs.map((name, number) => new Option(name, number)));
byId("filters").addEventListener("input", (event) => (event.target.id === "run" ? chooseRun() : show()));
byId("more").addEventListener("click", showMore);
chooseRun();
