// The source, with each quote marked where the server says that it is.
function showQuotes(source, quotes) {
  // The offsets count code points, while a JavaScript string counts some of them twice.
  const characters = [...source];
  const spans = Object.entries(quotes);
  // Quotes may overlap, so the text is cut wherever one starts or ends.
  const edges = new Set([0, characters.length, ...spans.flatMap(([, { start, end }]) => [start, end])]);
  const cuts = [...edges].sort((a, b) => a - b);
  const parts = cuts.slice(1).map((end, place) => {
    const text = characters.slice(cuts[place], end).join("");
    const covering = spans.filter(([, span]) => span.start < end && end <= span.end);
    if (!covering.length) return text;
    const names = (some) => some.map(([pointer]) => pointer || "(the value)").join(" ");
    const part = element("mark", text, { title: names(covering), className: covering.length > 1 ? "shared" : "" });
    const ending = covering.filter(([, span]) => span.end === end);
    if (ending.length) part.dataset.fields = names(ending);
    return part;
  });
  $("quoted").replaceChildren(...parts);
  $("quoted-box").hidden = false;
  $("quoted").scrollTop = ($("quoted").querySelector("mark")?.offsetTop ?? 0) - $("quoted").clientHeight / 3;
}
