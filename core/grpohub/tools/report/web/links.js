// The URL fragment that names an episode, such as #run=a&step=3&env=sea&group=0&place=1.
// `place` counts the group's lines from 0. `episode_link` in episodes.py writes the same.

function episodeLink(episode) {
  const { run, step, env, group, isHeldOut } = episode;
  const place = groupMembers(run, isHeldOut, episode).indexOf(episode);
  const fields = new URLSearchParams({ run: run.name, step, env, group, place });
  if (isHeldOut) fields.set("held-out", "1");
  return `#${fields}`;
}

// The episodes of one group, in the order of their file.
function groupMembers(run, isHeldOut, wanted) {
  const { episodes } = isHeldOut ? run.held_out : run.training;
  const isMember = (episode) =>
    ["step", "group", "env"].every((key) => String(episode[key]) === String(wanted[key]));
  return episodes.filter(isMember);
}

// The fields of a URL's fragment, or null if it names no episode.
function linkFields(url) {
  const fields = Object.fromEntries(new URLSearchParams(new URL(url).hash.slice(1)));
  return "run" in fields ? fields : null;
}

// The linked episode and its group. The episode is undefined if the report lacks it.
function linkedEpisode(fields) {
  const run = data.runs.find(({ name }) => name === fields.run);
  const group = run ? groupMembers(run, "held-out" in fields, fields) : [];
  return { episode: group[Number(fields.place)], group };
}
