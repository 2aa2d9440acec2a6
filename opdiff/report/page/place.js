// Where the reader was in a view: kept with its entry in the history, so that Back and a reload return there.
const inView = (selector) => [...$("view").querySelectorAll(selector)];
const FOLDS = "details:not(details details)", BOXES = ".scroll, .code", STOPS = "a, button, summary";
let shownAddress;

function rememberPlace(event) {
  // An event may come after the address has changed, and before its view is there.
  if (location.hash !== shownAddress) return;
  // Safari gives a link no focus when it is clicked.
  const clicked = event?.type === "click" && event.target.closest(STOPS);
  const place = {
    scrollY,
    pages: inView(".more").map((button) => button.pages),
    open: inView(FOLDS).map((fold) => fold.open),
    boxes: inView(BOXES).map((box) => [box.scrollLeft, box.scrollTop]),
    focus: inView(STOPS).indexOf(clicked || document.activeElement),
  };
  history.replaceState(place, "");
}

// Each step makes the elements that the next one counts.
function restorePlace({ scrollY, pages, open, boxes, focus }) {
  inView(".more").forEach((button, at) => {
    while (button.pages < pages[at]) button.extend();
  });
  inView(FOLDS).forEach((fold, at) => having({ open: Boolean(open[at]) }, fold).ontoggle?.());
  inView(BOXES).forEach((box, at) => box.scrollTo(...(boxes[at] ?? [0, 0])));
  (inView(STOPS)[focus] ?? $("view")).focus({ preventScroll: true });
  scrollTo(0, scrollY);
}

function keepPlaces() {
  history.scrollRestoration = "manual";
  for (const name of ["click", "scrollend"]) document.addEventListener(name, rememberPlace, true);
  $("view").addEventListener("toggle", () => setTimeout(rememberPlace), true);
}
