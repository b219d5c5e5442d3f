// Starts the page, and shows the episodes anew whenever a filter changes.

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

function onFilterChange(event) {
  if (event.target.id === "run") offerChoices();
  saveFilters();
  showEpisodes();
}

function restoreEpisodes() {
  restoreFilters();
  showEpisodes();
}

setUpCharts();
setUpDialog();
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
