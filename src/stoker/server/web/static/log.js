// Fetches a step's log lines when they are needed. The server renders them, and puts a gap where lines are left out.
{
  const CHUNK_LINES = 1000;
  const MAX_FOLLOWED_LINES = 5000;
  const job = document.querySelector("#steps").dataset.job;
  const pendingFetches = new WeakMap();

  const lineNumber = (line) => Number(line.id.split("-")[1]);
  const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 30;

  // Runs one fetch at a time for each step. If one fails, the next refresh or click tries again.
  function enqueue(box, task) {
    pendingFetches.set(box, (pendingFetches.get(box) ?? Promise.resolve()).then(task).catch(() => {}));
  }

  async function fetchLines(box, range) {
    const response = await fetch(`/jobs/${job}/lines?${new URLSearchParams({ step: box.dataset.step, ...range })}`);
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
    if (!lines.length || (lines.length > MAX_FOLLOWED_LINES && isAtEnd(box))) {
      [first, replaced] = [1, [...box.childNodes]];
    } else if (end.matches(".unended") && last - lineNumber(end.firstElementChild) < CHUNK_LINES) {
      [first, replaced] = [lineNumber(end.firstElementChild), [end]]; // so that the new lines join their group
    }
    const fresh = await fetchLines(box, { first, last });
    const [follows, isEndVisible] = [isAtEnd(box), box.getBoundingClientRect().bottom <= innerHeight + 1];
    for (const node of replaced) node.remove();
    box.append(fresh);
    if (follows) box.scrollTop = box.scrollHeight;
    if (follows && isEndVisible && lines.length) box.scrollIntoView({ block: "nearest" });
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

  document.addEventListener("refreshed", catchUpAll);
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

  const query = new URLSearchParams(location.search);
  const wanted = document.getElementById(`L${query.get("step")}-${query.get("line")}`);
  for (const box of document.querySelectorAll(".lines")) box.scrollTop = box.scrollHeight;
  if (wanted) {
    highlight(wanted);
    wanted.scrollIntoView({ block: "center" });
  }
}
