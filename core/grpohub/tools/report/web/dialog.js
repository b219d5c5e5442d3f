// One whole conversation at full width, from which the reader can step to its neighbours.
// The dialog is open while the URL names an episode, so links, Back, Forward and reload all work.

let dialogView = { episodes: [], index: -1, search: null };
// The link or button that the reader used last, and how far the page was scrolled then.
let lastClick = null;

function urlWith(fragment) {
  return location.href.split("#")[0] + fragment;
}

// `episodes` are those that Previous and Next lead through.
function openDialog(episodes, episode, search) {
  dialogView = { episodes, search, index: episodes.indexOf(episode) };
  history.pushState({ followsPage: true }, "", urlWith(episodeLink(episode)));
  showDialog();
}

function moveDialog(offset) {
  const episode = dialogView.episodes[dialogView.index + offset];
  if (!episode) return;
  dialogView.index += offset;
  showDialog();
  history.replaceState(history.state, "", urlWith(episodeLink(episode)));
}

function showDialog() {
  const { episodes, index, search } = dialogView;
  const episode = episodes[index];
  const body = byId("dialog-body");
  if (episode) {
    const step = episode.isHeldOut ? `Held-out, step ${episode.step} ` : `Step ${episode.step} `;
    byId("dialog-title").replaceChildren(step, taskLabel(episode, search));
    body.replaceChildren(
      make("div", "head", scoreLine(episode)),
      episodeFacts(episode, search),
      conversation(episode, search, { openAll: true }),
    );
  } else {
    byId("dialog-title").replaceChildren("No such episode");
    body.replaceChildren("The link names an episode that is not in this report.");
  }
  byId("dialog-run").replaceChildren(episode ? runLabel(episode.run) : "");
  byId("dialog-place").textContent = episode ? `${index + 1} of ${episodes.length}` : "";
  // A button that is disabled in earnest would lose the focus.
  byId("previous").setAttribute("aria-disabled", !episodes[index - 1]);
  byId("next").setAttribute("aria-disabled", !episodes[index + 1]);
  if (!byId("dialog").open) byId("dialog").showModal();
  body.scrollTop = 0;
}

// `followsPage` says whether the reader comes from the page without the dialog.
function followUrl(followsPage) {
  const fields = linkFields(location.href);
  if (!fields) {
    byId("dialog").close();
    // Going back to a fragment such as #episodes would take the reader to its start.
    if (!followsPage && lastClick) {
      lastClick.control?.focus({ preventScroll: true });
      scrollTo({ top: lastClick.top });
    }
    return;
  }
  if (!history.state) history.replaceState({ followsPage }, "");
  const { episode, group } = linkedEpisode(fields);
  const episodes = episode ? ranked(group) : [];
  // Forward comes back to the neighbours that the reader had.
  const isAsLeft = episode && episode === dialogView.episodes[dialogView.index];
  if (!isAsLeft) {
    dialogView = { episodes, index: episodes.indexOf(episode), search: new Search("") };
  }
  showDialog();
}

// Closing is the same as Back, unless that would leave the page.
function leaveEpisodeUrl() {
  if (byId("dialog").open || !linkFields(location.href)) return;
  if (history.state?.followsPage) {
    history.back();
  } else {
    history.replaceState(null, "", urlWith(""));
  }
}

function setUpDialog() {
  const dialog = byId("dialog");
  byId("previous").addEventListener("click", () => moveDialog(-1));
  byId("next").addEventListener("click", () => moveDialog(1));
  byId("close").addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", leaveEpisodeUrl);
  dialog.addEventListener("keydown", (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const isShortcut = event.altKey || event.metaKey || event.shiftKey;
    if (offset && !isShortcut) moveDialog(offset);
  });
  document.querySelector("main").addEventListener("click", (event) => {
    lastClick = { control: event.target.closest("a, button"), top: scrollY };
  });
  addEventListener("hashchange", (event) => followUrl(!linkFields(event.oldURL)));
  followUrl(false);
}
