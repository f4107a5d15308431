// Draws a line from each job to the jobs that it needs, wherever the browser has laid them out.
{
  const HALF_GAP = 24;

  function draw() {
    const edges = document.querySelector(".edges");
    if (!edges) return;
    const nodes = new Map([...document.querySelectorAll(".node")].map((node) => [node.dataset.job, node]));
    const centreY = (node) => node.offsetTop + node.firstElementChild.offsetHeight / 2 + 1;
    const paths = [];
    for (const node of nodes.values()) {
      for (const needed of node.dataset.needs.split(" ").map((id) => nodes.get(id)).filter(Boolean)) {
        const [x, y, bend] = [node.offsetLeft, centreY(node), node.offsetLeft - HALF_GAP];
        const start = `M${needed.offsetLeft + needed.offsetWidth} ${centreY(needed)}H${bend - HALF_GAP}`;
        const path = document.createElementNS(edges.namespaceURI, "path");
        path.setAttribute("d", `${start}C${bend} ${centreY(needed)} ${bend} ${y} ${x} ${y}`);
        paths.push(path);
      }
    }
    edges.replaceChildren(...paths);
  }

  document.addEventListener("refreshed", draw);
  new ResizeObserver(draw).observe(document.querySelector("main"));
}
