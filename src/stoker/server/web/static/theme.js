// Follows the system's light or dark theme, until the theme button overrides it.
{
  const root = document.documentElement;
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
  document.addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
    if (root.dataset.theme === system) localStorage.removeItem("theme");
    else localStorage.theme = root.dataset.theme;
  });
}
