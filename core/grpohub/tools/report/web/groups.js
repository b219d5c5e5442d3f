// The training groups: the episodes of one task at one step, side by side.

const GROUPS_IN_A_PAGE = 12;

function groupCard(group, filter) {
  const members = ranked(group);
  const prompt = sharedPrompt(members);
  const title = make("h3", "", `Step ${members[0].step} `, taskLabel(members[0], filter.search));
  const rewards = members.map((episode) => episode.reward).filter(isNumber);
  const figures = rewards.length ? [`mean reward ${figure(mean(rewards))}`] : [];
  const hidden = members.filter((episode) => !filter.matches(episode)).length;
  if (hidden) figures.push(`${hidden} of ${members.length} hidden by the filters`);
  const cards = members.map((episode) => episodeCard(episode, members, prompt.length, filter));
  const blocks = prompt.map((message) => messageBlock(message, filter.search));
  // An agent's branches may share no prompt, and the first of them, which has the task, is folded.
  const preview = make("div", "preview", filter.search.marked(promptPreview(members[0])));
  const needsPreview = prompt.length === 0 && members[0].branches.length > 1;
  return make(
    "div",
    "group card",
    make("div", "heading", title, make("span", "quiet", figures.join(" · "))),
    needsPreview ? preview : make("div", "prompt", blocks),
    make("div", "members", cards),
  );
}

// `matching` holds the training episodes that pass the filter.
function showGroups(filter, matching) {
  const selection = filter.run.training;
  const groupOf = (episode) => `${episode.step} ${episode.group}`;
  const wanted = new Set(matching.map(groupOf));
  const members = selection.episodes.filter((episode) => wanted.has(groupOf(episode)));
  const groups = groupBy(members, groupOf);
  groups.sort(([a], [b]) => b.step - a.step || a.group - b.group);

  const notes = leftOutNote(selection);
  if (selection.episodes.length && !groups.length) {
    notes.push(nothingMatches("training episode"));
  } else if (!groups.length && !selection.left_out) {
    notes.push(make("p", "empty card", "This run has no training episodes."));
  }
  byId("training-notes").replaceChildren(...notes);
  const build = (group) => groupCard(group, filter);
  fillInPages(byId("groups"), groups, GROUPS_IN_A_PAGE, "groups", build);
}
