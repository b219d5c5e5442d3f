// The held-out tasks: each task's reward at each evaluation, and the episodes behind it.

const TASKS_IN_A_PAGE = 8;
const SCORES_IN_A_ROW = 7;
const EVALUATIONS_IN_A_TASK = 12;

// Each order is a key that is lowest for the first task, or null for a task that goes last.
const TASK_ORDERS = {
  change: (task) => task.change && -Math.abs(task.change),
  better: (task) => task.change && -task.change,
  worse: (task) => task.change,
  lowest: (task) => task.last,
};

class HeldOutTask {
  // `steps` are those of the evaluations in the chosen range, in order.
  constructor(episodes, steps) {
    this.episodes = episodes;
    const first = this.rewardAt(steps[0]);
    this.last = this.rewardAt(steps.at(-1));
    const isComparable = steps.length > 1 && first !== null && this.last !== null;
    this.change = isComparable ? this.last - first : null;
  }

  episodesAt(step) {
    return this.episodes.filter((episode) => episode.step === step);
  }

  // The mean over the task's samples, or null if none of them was scored.
  rewardAt(step) {
    const rewards = this.episodesAt(step)
      .map((episode) => episode.reward)
      .filter(isNumber);
    return rewards.length ? mean(rewards) : null;
  }

  scoreLabelAt(step) {
    if (!this.episodesAt(step).length) return "not run";
    const reward = this.rewardAt(step);
    return reward === null ? "unscored" : figure(reward);
  }
}

function scoreCells(task, steps) {
  const firstReward = task.rewardAt(steps[0]);
  const cell = (className, label, value) => {
    return make("span", `cell ${className}`, make("small", "", label), value);
  };
  const cells = spaced(steps, SCORES_IN_A_ROW).map((step) => {
    const reward = task.rewardAt(step);
    const change = reward === null || firstReward === null ? null : reward - firstReward;
    return cell(direction(change), `step ${step}`, task.scoreLabelAt(step));
  });
  if (steps.length > 1) {
    const label = task.change === null ? "none" : signed(task.change);
    cells.push(cell(`change ${direction(task.change)}`, "change", label));
  }
  return make("span", "scores", cells);
}

// The task's episodes, in a column for each evaluation.
function taskBody(task, steps, filter) {
  const runSteps = steps.filter((step) => task.episodesAt(step).length);
  const matchingSteps = runSteps.filter((step) => {
    return task.episodesAt(step).some((episode) => filter.matches(episode));
  });
  // Where not all fit, the evaluations that the filters ask for come before the others.
  const fitsAll = runSteps.length <= EVALUATIONS_IN_A_TASK;
  const shownSteps = fitsAll ? runSteps : spaced(matchingSteps, EVALUATIONS_IN_A_TASK);
  const episodes = shownSteps.flatMap((step) => ranked(task.episodesAt(step)));
  const prompt = sharedPrompt(episodes);
  const columns = groupBy(episodes, (episode) => episode.step).map((samples) => {
    const cards = samples.map((episode) => episodeCard(episode, episodes, prompt.length, filter));
    return make("div", "evaluation", make("h4", "", `Step ${samples[0].step}`), cards);
  });
  const body = make(
    "div",
    "task-body",
    make(
      "div",
      "prompt",
      prompt.map((message) => messageBlock(message, filter.search)),
    ),
    make("div", "members", columns),
  );
  if (!fitsAll) {
    const shown = `${shownSteps.length} of ${runSteps.length} evaluations are shown.`;
    body.append(make("p", "quiet", `${shown} Choose a range of steps to see the others.`));
  }
  return body;
}

function taskRow(task, steps, filter, isOpen) {
  const [episode] = task.episodes;
  const preview = make("span", "preview", filter.search.marked(promptPreview(episode)));
  const name = make("span", "name", preview, taskLabel(episode, filter.search));
  // Tasks may differ only by their pictures.
  const picture = firstQuestion(episode).find(isPicture);
  const summary = make("summary", "", picture ? image(picture[0]) : [], name);
  summary.append(scoreCells(task, steps));
  const row = make("details", "task card", summary);
  const addBody = () => row.append(taskBody(task, steps, filter));
  // The episodes are laid out only for a task that is opened.
  if (isOpen) {
    addBody();
  } else {
    row.addEventListener("toggle", addBody, { once: true });
  }
  row.open = isOpen;
  return row;
}

function describeChanges(tasks, steps) {
  const all = counted(tasks.length, "task");
  if (steps.length === 1) return `${all}, evaluated at step ${steps[0]}.`;
  const changes = tasks.map((task) => task.change).filter(isNumber);
  const tally = (kind) => count(changes.filter((change) => direction(change) === kind).length);
  const parts = [`${tally("up")} better`, `${tally("down")} worse`, `${tally("")} the same`];
  const unknown = tasks.length - changes.length;
  if (unknown) parts.push(`${count(unknown)} without a score at both steps`);
  return `${all}, from step ${steps[0]} to step ${steps.at(-1)}: ${parts.join(", ")}.`;
}

// A resume with a new reward weight or token limit moves scores although the model is the same.
function scoreChangeNotes(run, steps) {
  const isBetween = ({ scored_from: step }) => steps[0] < step && step <= steps.at(-1);
  return run.score_changes.filter(isBetween).map(({ step }) => {
    const change = `The settings that the scores depend on changed after step ${step}`;
    return make("p", "note", `${change}, so a difference across it may not be the model's.`);
  });
}

// A function that names an episode's task. Tasks that share an id are told apart by their prompts.
function taskKeys(episodes) {
  const idOf = (episode) => JSON.stringify([episode.env, episode.task_id]);
  const sharedIds = new Set(
    groupBy(episodes, (episode) => `${episode.step} ${idOf(episode)}`)
      .filter((sameId) => sameId.some((episode) => episode.group !== sameId[0].group))
      .map(([episode]) => idOf(episode)),
  );
  const questionOf = (episode) => JSON.stringify(firstQuestion(episode));
  return (episode) => idOf(episode) + (sharedIds.has(idOf(episode)) ? questionOf(episode) : "");
}

// `matching` holds the held-out episodes that pass the filter. Their tasks are shown.
function showHeldOut(filter, matching) {
  const selection = filter.run.held_out;
  const taskOf = taskKeys(selection.episodes);
  const wanted = new Set(matching.map(taskOf));
  const inRange = selection.episodes.filter((episode) => filter.steps.includes(episode.step));
  const steps = distinct(inRange.map((episode) => episode.step)).sort((a, b) => a - b);
  const tasks = groupBy(inRange, taskOf)
    .filter(([episode]) => wanted.has(taskOf(episode)))
    .map((episodes) => new HeldOutTask(episodes, steps));
  const keyOf = (task) => TASK_ORDERS[byId("order").value](task) ?? Number.MAX_VALUE;
  tasks.sort((a, b) => keyOf(a) - keyOf(b));

  const notes = leftOutNote(selection);
  if (tasks.length) {
    notes.push(make("p", "changes", describeChanges(tasks, steps)));
    notes.push(...scoreChangeNotes(filter.run, steps));
  } else if (selection.episodes.length) {
    notes.push(nothingMatches("held-out episode"));
  } else if (!selection.left_out) {
    notes.push(make("p", "empty card", "This run's folder has no held-out episodes."));
  }
  byId("held-out-notes").replaceChildren(...notes);
  const build = (task, index) => taskRow(task, steps, filter, index === 0);
  fillInPages(byId("tasks"), tasks, TASKS_IN_A_PAGE, "tasks", build);

  const isAbsent = !filter.run.was_evaluated && !selection.episodes.length;
  byId("held-out").hidden = isAbsent;
  byId("to-held-out").hidden = isAbsent;
  byId("order").hidden = tasks.length < 2;
}
