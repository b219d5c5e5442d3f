// The pictures that training episodes attached, in a strip for each of some steps.

const STRIPS = 8;
const PICTURES_IN_A_STRIP = 16;

function thumbnail(episode, episodes, search) {
  const picture = attachedImage(picturesOf(episode)[0]);
  const open = button("thumbnail", picture, () => openDialog(episodes, episode, search));
  const reward = isNumber(episode.reward) ? figure(episode.reward) : "unscored";
  const caption = make("figcaption", "", make("b", "", reward), String(episode.task_id));
  const element = make("figure", "", open, caption);
  element.title = episode.task_id;
  return element;
}

function pictureStrip(episodes, search) {
  const { step } = episodes[0];
  const choose = button("", `Step ${step}`, () => {
    setFilters({ "first-step": step, "last-step": step });
    byId("episodes").scrollIntoView();
  });
  choose.title = "Show only this step";
  const shown = spaced(episodes, PICTURES_IN_A_STRIP);
  return make(
    "div",
    "strip",
    choose,
    shown.map((episode) => thumbnail(episode, shown, search)),
  );
}

// `matching` holds the training episodes that pass the filter.
function showPictures(filter, matching) {
  const pictured = matching.filter((episode) => picturesOf(episode).length);
  const steps = groupBy(pictured, (episode) => episode.step).sort(([a], [b]) => a.step - b.step);
  const strips = spaced(steps, STRIPS).map((episodes) => pictureStrip(episodes, filter.search));
  byId("strips").replaceChildren(...strips);
  const shown = byId("strips").querySelectorAll("img").length;
  if (shown < pictured.length) {
    const some = `${shown} of ${counted(pictured.length, "picture")} are shown.`;
    byId("strips").append(make("p", "quiet", `${some} Narrow the filters to see others.`));
  }
  byId("pictures").hidden = pictured.length === 0;
  byId("to-pictures").hidden = pictured.length === 0;
}
