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
  for (const place of document.querySelectorAll(".chosen-run")) {
    place.replaceChildren(runLabelIfSeveral(run));
  }
}

// What is scrolled into view has to stop below a sticky bar, whose height depends on its content.
function trackBarHeights() {
  const observer = new ResizeObserver((entries) => {
    for (const { target: bar } of entries) {
      bar.parentElement.style.setProperty("--bar-height", `${bar.offsetHeight}px`);
    }
  });
  for (const bar of document.querySelectorAll(".bar")) observer.observe(bar);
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
  const focused = document.activeElement;
  const focusedPart = focused.closest("#filters, section");
  showEpisodes();
  // The button that changed the filters may be gone now.
  if (focusedPart && !focused.offsetParent) moveFocus(focusedPart);
  // The sections above it have changed their height, which would carry the reader elsewhere.
  section?.scrollIntoView();
}

function restoreEpisodes() {
  restoreFilters();
  showEpisodes();
}

setUpCharts();
trackBarHeights();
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
