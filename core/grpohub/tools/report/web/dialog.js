// One whole conversation at full width, from which the reader can step to its neighbours.

let dialogView = null;

function openDialog(episodes, episode, search) {
  dialogView = { episodes, search, index: episodes.indexOf(episode) };
  byId("dialog").showModal();
  moveDialog(0);
}

function moveDialog(offset) {
  const { episodes, search } = dialogView;
  const index = dialogView.index + offset;
  if (index < 0 || index >= episodes.length) return;
  dialogView.index = index;
  const episode = episodes[index];
  byId("dialog-title").replaceChildren(`Step ${episode.step} `, taskLabel(episode, search));
  byId("dialog-place").textContent = `${index + 1} of ${episodes.length}`;
  byId("previous").disabled = index === 0;
  byId("next").disabled = index === episodes.length - 1;
  const body = byId("dialog-body");
  body.replaceChildren(
    make("div", "head", scoreLine(episode)),
    episodeFacts(episode, search),
    conversation(episode, search, { openAll: true }),
  );
  body.scrollTop = 0;
  // The keys have to reach the dialog even if the button that had the focus is now disabled.
  body.focus();
}

function setUpDialog() {
  const dialog = byId("dialog");
  byId("previous").addEventListener("click", () => moveDialog(-1));
  byId("next").addEventListener("click", () => moveDialog(1));
  byId("close").addEventListener("click", () => dialog.close());
  dialog.addEventListener("keydown", (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const isShortcut = event.altKey || event.metaKey || event.shiftKey;
    if (offset && !isShortcut) moveDialog(offset);
  });
}
