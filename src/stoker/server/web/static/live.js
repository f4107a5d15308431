// Keeps a page up to date: fetches it again, and changes only what differs.
// The children of an element with data-keep belong to another script, which listens for the "refreshed" event.
{
  const main = document.querySelector("main");
  const SUBMISSION = "input[name=submission]"; // The server acts only once on forms with the same value.
  const toggledByHand = new WeakSet();

  function copyAttributes(old, fresh) {
    const mayChange = (name) => name !== "open" || (fresh.open && !toggledByHand.has(old));
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name) && mayChange(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value && mayChange(name)) old.setAttribute(name, value);
    }
  }

  function morph(old, fresh) {
    if (old.isEqualNode(fresh) || old.matches?.(SUBMISSION)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) {
      old.nodeValue = fresh.nodeValue;
      return;
    }
    copyAttributes(old, fresh);
    if (old.hasAttribute("data-keep")) return;
    const wanted = new Set([...fresh.children].map((child) => child.id));
    const named = new Map();
    for (const child of [...old.children].filter((child) => child.id)) {
      if (wanted.has(child.id)) named.set(child.id, child);
      else child.remove();
    }
    let next = old.firstChild;
    const dropNext = () => {
      const dropped = next;
      next = next.nextSibling;
      dropped.remove();
    };
    for (const child of [...fresh.childNodes]) {
      const match = child.id ? named.get(child.id) : !next?.id && next?.nodeName === child.nodeName && next;
      // Moving an element would lose its focus and its scroll position, so the nodes before it are removed instead.
      while (match && next && next !== match && !next.id) dropNext();
      if (match && match === next) next = next.nextSibling;
      else old.insertBefore(match || child, next);
      if (match) morph(match, child);
    }
    while (next) dropNext();
  }

  async function refresh() {
    const response = await fetch(location.href, { headers: { "Stoker-Refresh": "1" } });
    document.querySelector("#signed-out").hidden = response.status !== 401;
    if (response.status === 401) return;
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    document.title = page.title;
    morph(main, page.querySelector("main"));
    document.dispatchEvent(new Event("refreshed"));
  }

  async function refreshOrWarn() {
    document.querySelector("#offline").hidden = await refresh().then(() => true, () => false);
  }

  async function keepRefreshing() {
    while (main.dataset.live) {
      await new Promise((resolve) => setTimeout(resolve, main.dataset.live));
      if (!document.hidden) await refreshOrWarn();
    }
  }

  // After Back, a browser shows the page as it was left: with its old content, and with the choice that led away from it.
  function resetAfterBack() {
    for (const option of document.querySelectorAll("select[autocomplete=off] option")) option.selected = option.defaultSelected;
    for (const field of document.querySelectorAll(SUBMISSION)) field.value = crypto.getRandomValues(new Uint32Array(2)).join("-");
    if (main.dataset.live) refreshOrWarn();
  }

  document.addEventListener("click", (event) => toggledByHand.add(event.target.closest("summary")?.parentNode ?? main));
  // The second click of a double click may land on the next page, which has "Force cancel" where "Re-run all" was.
  document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button")?.form && event.preventDefault());
  document.addEventListener("change", (event) => event.target.matches("[data-submit]") && event.target.form.submit());
  addEventListener("pageshow", (event) => {
    if (event.persisted || performance.getEntriesByType("navigation")[0]?.type === "back_forward") resetAfterBack();
  });
  keepRefreshing();
}
