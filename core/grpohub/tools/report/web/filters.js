// The filter bar: reading it, and keeping its values when the reader leaves the page.

const RANGE_INPUTS = ["first-step", "last-step", "least", "most"];
const FILTER_INPUTS = ["env", ...RANGE_INPUTS, "outcome", "words"];
const STORAGE_KEY = `grpohub report ${location.pathname}`;

// An inclusive range from two inputs. An empty input sets no bound.
class NumberRange {
  constructor(name, lowInput, highInput) {
    this.problems = [];
    this.low = this.readBound(name, lowInput) ?? -Infinity;
    this.high = this.readBound(name, highInput) ?? Infinity;
    this.isSet = this.low > -Infinity || this.high < Infinity;
    if (this.low > this.high) this.problems.push(`${name}: ${this.low} is above ${this.high}.`);
  }

  readBound(name, input) {
    const typed = input.value.trim();
    // The page writes a thousand steps as 1,000. In a reward, a comma can only be a decimal one.
    const comma = input.inputMode === "numeric" ? "" : ".";
    const text = typed.replace(/[−–]/g, "-").replaceAll(",", comma);
    const isBlank = /^[-+]?\.?$/.test(text);
    const isInvalid = !isBlank && !Number.isFinite(Number(text));
    input.setAttribute("aria-invalid", isInvalid);
    if (isInvalid) this.problems.push(`${name}: “${typed}” is not a number, and is ignored.`);
    return isBlank || isInvalid ? null : Number(text);
  }

  includes(value) {
    return this.low <= value && value <= this.high;
  }
}

// What the filter bar asks for at this moment.
class Filter {
  constructor() {
    this.run = data.runs[byId("run").selectedIndex];
    this.env = byId("env").value;
    this.outcome = byId("outcome").value;
    this.steps = new NumberRange("Steps", byId("first-step"), byId("last-step"));
    this.rewards = new NumberRange("Reward", byId("least"), byId("most"));
    this.search = new Search(byId("words").value);
    this.problems = [...this.steps.problems, ...this.rewards.problems];
    this.isSet = FILTER_INPUTS.some((id) => byId(id).value !== "");
  }

  matches(episode) {
    return (
      this.steps.includes(episode.step) &&
      (this.env === "" || episode.env === this.env) &&
      (this.outcome === "" || outcomesOf(episode).includes(this.outcome)) &&
      (!this.rewards.isSet || this.matchesReward(episode.reward)) &&
      (this.search.isEmpty || this.matchesText(episode))
    );
  }

  matchesText(episode) {
    return this.search.findsAllIn(searchableTexts(episode), String(episode.task_id));
  }

  // A reward of -0.6000000000000001 shows as -0.6, and has to be found by either number.
  matchesReward(reward) {
    if (!isNumber(reward)) return false;
    return this.rewards.includes(reward) || this.rewards.includes(rounded(reward));
  }
}

// Offers the environments and outcomes of the chosen run, and keeps a choice that it has too.
function offerChoices() {
  const run = data.runs[byId("run").selectedIndex];
  const episodes = [...run.training.episodes, ...run.held_out.episodes];
  const choices = {
    env: episodes.map((episode) => episode.env),
    outcome: episodes.flatMap(outcomesOf),
  };
  for (const [id, values] of Object.entries(choices)) {
    const chosen = byId(id).value;
    const options = distinct(values)
      .sort()
      .map((value) => new Option(value, value));
    byId(id).replaceChildren(new Option("all", ""), ...options);
    setControl(id, chosen);
  }
}

function setControl(id, value) {
  const control = byId(id);
  control.value = value ?? "";
  const hasNoSuchOption = control.selectedIndex === -1;
  if (hasNoSuchOption) control.selectedIndex = 0;
}

// Sets some filters as if the reader had.
function setFilters(values) {
  for (const [id, value] of Object.entries(values)) setControl(id, value);
  byId("filters").dispatchEvent(new Event("input"));
}

function clearFilters() {
  setFilters(Object.fromEntries(FILTER_INPUTS.map((id) => [id, ""])));
}

function saveFilters() {
  const values = ["run", "order", ...FILTER_INPUTS].map((id) => [id, byId(id).value]);
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries(values)));
  } catch {
    // A sandboxed frame has no storage. The page then starts afresh each time.
  }
}

function savedFilters() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
  } catch {
    return {};
  }
}

function restoreFilters() {
  const saved = savedFilters();
  setControl("run", saved.run);
  offerChoices();
  for (const id of ["order", ...FILTER_INPUTS]) setControl(id, saved[id]);
}

// Says that the filters let nothing through, and offers the way back.
function nothingMatches(noun) {
  const clear = button("link", "Clear the filters", clearFilters);
  return make("p", "empty card", `No ${noun} in this report matches the filters. `, clear);
}

function leftOutNote(selection) {
  if (!selection.left_out) return [];
  return [make("p", "note", `Only ${selection.left_out} The run's folder has them all.`)];
}
