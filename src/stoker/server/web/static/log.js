// Fetches a step's log lines when they are needed. The server renders them, and puts a gap where lines are left out.
{
  const CHUNK_LINES = 1000;
  const MAX_FOLLOWED_LINES = 5000;
  const steps = document.querySelector("#steps");
  const followButton = document.querySelector("#follow");
  const query = new URLSearchParams(location.search);
  const pendingFetches = new WeakMap();
  const scrollPositions = new WeakMap();
  const isRunning = () => steps.dataset.status !== "completed";
  let isFollowing = isRunning() && !query.has("line") && [null, steps.dataset.followed].includes(query.get("step"));

  const lineNumber = (line) => Number(line.id.split("-")[1]);
  const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 30;

  const followedStep = () => document.getElementById(`step-${steps.dataset.followed}`);

  function isNewestInView() {
    const step = followedStep();
    if (!step?.open) return false;
    const bottom = step.getBoundingClientRect().bottom;
    return isAtEnd(step.querySelector(".lines")) && bottom > 0 && bottom < innerHeight + 30;
  }

  function setFollowing(value) {
    isFollowing = value;
    followButton.hidden = isFollowing || !isRunning() || !followedStep();
  }

  // Scrolls both the step's box and the page, and moves on to the next step when that one prints.
  function showNewest() {
    const step = followedStep();
    if (!isFollowing || !step) return;
    step.open = true;
    const box = step.querySelector(".lines");
    box.scrollTop = box.scrollHeight;
    const bottom = step.getBoundingClientRect().bottom;
    if (bottom < 0 || bottom > innerHeight - 12) scrollBy(0, bottom - innerHeight + 24);
    scrollPositions.set(box, box.scrollTop).set(document, scrollY);
  }

  // Scrolling back stops the following, and scrolling to the newest line resumes it.
  function onScroll({ target }) {
    const position = target === document ? scrollY : target.scrollTop;
    const previous = scrollPositions.get(target) ?? position;
    scrollPositions.set(target, position);
    if (position < previous && !isNewestInView()) setFollowing(false);
    if (position > previous && isNewestInView()) setFollowing(isRunning() || isFollowing);
  }

  // Runs one fetch at a time for each step. If one fails, the next refresh or click tries again.
  function enqueue(box, task) {
    pendingFetches.set(box, (pendingFetches.get(box) ?? Promise.resolve()).then(task).catch(() => {}));
  }

  async function fetchLines(box, range) {
    const response = await fetch(`/jobs/${steps.dataset.job}/lines?${new URLSearchParams({ step: box.dataset.step, ...range })}`);
    if (!response.ok) throw new Error(response.statusText);
    const template = document.createElement("template");
    template.innerHTML = await response.text();
    return template.content;
  }

  async function catchUp(box) {
    if (!box.parentNode.open) return;
    const lines = box.querySelectorAll(".line");
    const [last, end] = [Number(box.dataset.count), box.lastElementChild];
    const shown = !lines.length ? 0 : end.matches(".gap") ? Number(end.dataset.last) : lineNumber(lines[lines.length - 1]);
    if (shown >= last) return;
    let [first, replaced] = [shown + 1, []];
    if (!lines.length || (lines.length > MAX_FOLLOWED_LINES && isFollowing)) {
      [first, replaced] = [1, [...box.childNodes]];
    } else if (end.matches(".unended") && last - lineNumber(end.firstElementChild) < CHUNK_LINES) {
      [first, replaced] = [lineNumber(end.firstElementChild), [end]]; // so that the new lines join their group
    }
    const fresh = await fetchLines(box, { first, last });
    const staysAtEnd = !lines.length || (isFollowing && isAtEnd(box));
    for (const node of replaced) node.remove();
    box.append(fresh);
    if (staysAtEnd) box.scrollTop = box.scrollHeight;
    showNewest();
  }

  async function fillGap(box, gap, start) {
    const fresh = await fetchLines(box, { ...gap.dataset, ...(start && { start }) });
    const [above, below] = [box.scrollTop, box.scrollHeight - box.scrollTop];
    gap.replaceWith(fresh);
    box.scrollTop = start ? above : box.scrollHeight - below;
  }

  function highlight(line) {
    document.querySelector(".chosen")?.classList.remove("chosen");
    line.classList.add("chosen");
  }

  function catchUpAll() {
    for (const box of document.querySelectorAll(".lines")) enqueue(box, () => catchUp(box));
  }

  document.addEventListener("refreshed", () => {
    setFollowing(isFollowing);
    showNewest();
    catchUpAll();
  });
  document.addEventListener("scroll", onScroll, true);
  followButton.addEventListener("click", () => {
    setFollowing(true);
    showNewest();
  });
  // Whoever opens a step or picks a line wants to read there.
  steps.addEventListener("click", (event) => event.target.closest("summary, a") && setFollowing(false));
  document.addEventListener("toggle", (event) => event.target.matches(".step") && catchUpAll(), true);
  document.addEventListener("click", (event) => {
    const link = event.target.closest(".lines a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const [box, holder] = [link.closest(".lines"), link.parentNode];
    if (holder.matches(".gap")) {
      enqueue(box, () => holder.isConnected && fillGap(box, holder, link.dataset.start));
    } else {
      history.replaceState(null, "", link.href);
      highlight(holder);
    }
  });

  const wanted = document.getElementById(`L${query.get("step")}-${query.get("line")}`);
  for (const box of document.querySelectorAll(".lines")) box.scrollTop = box.scrollHeight;
  setFollowing(isFollowing);
  showNewest();
  if (wanted) {
    highlight(wanted);
    wanted.scrollIntoView({ block: "center" });
  }
}
