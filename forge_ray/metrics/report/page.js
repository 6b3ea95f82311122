for (const chart of document.querySelectorAll("svg[data-points]")) {
  const points = JSON.parse(chart.dataset.points);
  const pointer = chart.querySelector(".pointer");
  const label = pointer.querySelector("text");
  const width = chart.viewBox.baseVal.width;
  chart.addEventListener("pointermove", (event) => {
    if (!points.length) return;
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const distance = ([x, y]) => Math.abs(x - at.x) + Math.abs(y - at.y) / 20;
    const [x, y, text] = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    pointer.setAttribute("transform", `translate(${x} ${y})`);
    label.textContent = text;
    label.setAttribute("text-anchor", x > width / 2 ? "end" : "start");
    label.setAttribute("x", x > width / 2 ? -8 : 8);
    label.setAttribute("y", y < 30 ? 16 : -8);
  });
}
