// Keeps the dispatch form's inputs in sync with the repository, the branch and the workflow that are chosen in it.
{
  const form = document.querySelector("#dispatch");
  const formValues = () => new URLSearchParams(new FormData(form));

  function dispatchUrl(...names) {
    const values = formValues();
    return `/dispatch?${new URLSearchParams(names.filter((name) => values.get(name)).map((name) => [name, values.get(name)]))}`;
  }

  // The page is changed in place, since leaving it would lose what was typed and a click on "Run workflow".
  async function showBranch() {
    const sent = formValues();
    const response = await fetch("/dispatch/form", { method: "POST", body: sent });
    if (!response.ok) return;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (`${formValues()}` !== `${sent}`) return showBranch();
    form.querySelector("#problem").replaceWith(page.querySelector("#problem"));
    const [old, fresh] = [form, page].map((root) => root.querySelector("#choice"));
    if (old.dataset.offer !== fresh.dataset.offer) {
      const focused = old.contains(document.activeElement) && document.activeElement.name;
      old.replaceWith(fresh);
      if (focused) document.getElementsByName(focused)[0]?.focus();
    }
    form.elements.ref.defaultValue = sent.get("ref");
    history.replaceState(null, "", dispatchUrl("repository", "workflow", "ref"));
  }

  // After signing in, this page answers a request that held the token. The browser's history must not keep that.
  if (form && location.pathname !== "/dispatch") history.replaceState(null, "", dispatchUrl("repository", "workflow", "ref"));

  form?.addEventListener("change", ({ target }) => {
    if (target.name === "repository") location.assign(dispatchUrl("repository"));
    if (target.name === "workflow") location.assign(dispatchUrl("repository", "workflow", "ref"));
    // If this fails, the server still shows the branch's own form in place of starting a run.
    if (target.name === "ref") showBranch().catch(() => {});
  });
}
