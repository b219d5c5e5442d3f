// Starts the page, and shows the episodes anew whenever a filter changes.

const READING_MARGIN = 40;

function showEpisodes() {
  const filter = new Filter();
  const { run } = filter;
  const training = run.training.episodes.filter((episode) => filter.matches(episode));
  const heldOut = run.held_out.episodes.filter((episode) => filter.matches(episode));
  showHeldOut(filter, heldOut);
  showPictures(filter, training);
  showGroups(filter, training);

  const share = (matching, all, noun) =>
    `${count(matching.length)} of ${counted(all.length, noun)}`;
  const counts = [share(training, run.training.episodes, "training episode")];
  if (run.held_out.episodes.length) {
    counts.push(share(heldOut, run.held_out.episodes, "held-out episode"));
  }
  byId("count").textContent = counts.join(", ");
  byId("problems").textContent = filter.problems.join(" ");
  byId("clear").hidden = !filter.isSet;
}

// The section that the reader is in, if the filter bar is stuck to the top of the window.
function sectionBehindFilters() {
  const edge = byId("filters").getBoundingClientRect().bottom + READING_MARGIN;
  const sections = [...document.querySelectorAll("#explorer > section:not([hidden])")];
  const isStuck = byId("filters").offsetTop > byId("explorer").offsetTop + READING_MARGIN;
  return isStuck ? sections.find((each) => each.getBoundingClientRect().bottom > edge) : null;
}

function onFilterChange(event) {
  if (event.target.id === "run") offerChoices();
  saveFilters();
  const section = sectionBehindFilters();
  showEpisodes();
  // The sections above it have changed their height, which would carry the reader elsewhere.
  section?.scrollIntoView();
}

function restoreEpisodes() {
  restoreFilters();
  showEpisodes();
}

setUpCharts();
byId("run").append(...data.runs.map(({ name }) => new Option(name, name)));
byId("filters").addEventListener("input", onFilterChange);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("order").addEventListener("input", onFilterChange);
byId("clear").addEventListener("click", clearFilters);
// Some browsers reset the controls of a page that they bring back from their back/forward cache.
addEventListener("pageshow", (event) => {
  if (event.persisted) restoreEpisodes();
});
restoreEpisodes();
setUpDialog();
