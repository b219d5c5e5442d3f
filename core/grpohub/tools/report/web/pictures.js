// The pictures that training episodes attached, in a strip for each of some steps.

const STRIPS = 8;
const PICTURES_IN_A_STRIP = 16;

// The episodes of one step, with each group's best and worst before all the others.
function extremesFirst(groups) {
  const extremes = groups.flatMap((group) => {
    const worst = group.findLast((episode) => isNumber(episode.reward));
    return [group[0], worst ?? group[0]];
  });
  // The groups take turns at the places that are left.
  const byRank = groups.flatMap((group) => [...group.entries()]).sort(([a], [b]) => a - b);
  return distinct([...extremes, ...byRank.map(([, episode]) => episode)]);
}

// Each distinct picture of one step, with the episode that stands for it and the number that have
// it. The most telling ones come first.
function distinctPictures(groups) {
  const all = extremesFirst(groups).flatMap((episode) => {
    return picturesOf(episode).map((attachment) => ({ episode, attachment }));
  });
  return groupBy(all, ({ attachment: [, , number] }) => number).map((same) => {
    return { ...same[0], episodeCount: distinct(same.map(({ episode }) => episode)).length };
  });
}

function thumbnail({ episode, attachment, episodeCount }, episodes, search) {
  const picture = attachedImage(attachment);
  const open = button("thumbnail", picture, () => openDialog(episodes, episode, search));
  const caption = make(
    "figcaption",
    "",
    make("b", "", rewardLabel(episode)),
    make("div", "", `step ${episode.step}`),
    make("div", "task-id", String(episode.task_id)),
    episodeCount > 1 ? make("div", "quiet", `in ${count(episodeCount)} episodes`) : [],
  );
  const element = make("figure", "", open, caption);
  element.title = `${episode.env} · ${episode.task_id}: ${attachment[0]}`;
  return element;
}

function pictureStrip(episodes, search) {
  const { step } = episodes[0];
  const choose = button("", `Step ${step}`, () => {
    setFilters({ "first-step": step, "last-step": step });
    moveFocus(byId("episodes"));
    byId("episodes").scrollIntoView();
  });
  choose.title = "Show only this step";
  const groups = groupBy(episodes, (episode) => episode.group).map(ranked);
  const pictures = distinctPictures(groups);
  // A group's pictures stand together, from the best to the worst.
  const order = groups.flat();
  const shown = pictures
    .slice(0, PICTURES_IN_A_STRIP)
    .sort((a, b) => order.indexOf(a.episode) - order.indexOf(b.episode));
  const neighbours = distinct(shown.map(({ episode }) => episode));
  const thumbnails = shown.map((picture) => thumbnail(picture, neighbours, search));
  const unshown = pictures.length - shown.length;
  const rest = unshown ? make("span", "quiet", `and ${counted(unshown, "other picture")}`) : [];
  return make("div", "strip", choose, make("div", "thumbnails", thumbnails, rest));
}

// `matching` holds the training episodes that pass the filter.
function showPictures(filter, matching) {
  const pictured = matching.filter((episode) => picturesOf(episode).length);
  const steps = groupBy(pictured, (episode) => episode.step).sort(([a], [b]) => a.step - b.step);
  const strips = spaced(steps, STRIPS).map((episodes) => pictureStrip(episodes, filter.search));
  byId("strips").replaceChildren(...strips);
  if (strips.length < steps.length) {
    const some = `${strips.length} of ${count(steps.length)} steps are shown.`;
    byId("strips").append(make("p", "quiet", `${some} Choose a range of steps to see the others.`));
  }
  byId("pictures").hidden = pictured.length === 0;
  byId("to-pictures").hidden = pictured.length === 0;
}
