// The Odds card. A series has a kind, a title, and a Map from each string to its share.
const CHART_ROWS = 8;
const CHART_HINT = $("chart-note").textContent;
// Samples come from the whole distribution, whatever the model's generation config would cut off.
const UNTRUNCATED = { do_sample: true, top_k: 0, top_p: 1, min_p: 0 };

function clearOdds() {
  for (const id of ["chart", "legend"]) $(id).replaceChildren();
  say("chart-warnings", "");
  say("chart-note", CHART_HINT);
}

// With no samples asked for, only the computed odds are charted.
async function chartOdds(body, n, signal) {
  const computes = body.parameters.grammar.type === "choice";
  // Computed odds are those at temperature 1, so the samples beside them are too.
  const temperature = computes ? 1 : body.parameters.temperature || 1;
  const series = [];
  clearOdds();
  try {
    if (n) series.push(await sampledSeries(body, "mask", n, temperature, signal));
    if (computes) series.push(await computedSeries(body, signal));
    else series.push(await sampledSeries(body, "exact", n, temperature, signal));
  } catch (error) {
    say("chart-note", signal.aborted ? "Stopped." : "No odds were drawn.");
    throw error;
  }
  drawChart($("chart"), series);
  $("legend").append(...series.map((each) => element("span", each.title, { className: each.kind })));
  say("chart-warnings", [...new Set(series.flatMap((each) => each.warnings))].join("\n"));
  const sampled = series.filter((each) => each.kind !== "computed");
  const counts = sampled.map((each) => `${each.count} ${each.title}`).join(" and ");
  const notes = n ? [`Shares of ${counts} samples at temperature ${temperature}.`] : [];
  say("chart-note", [...notes, ...series.map((each) => each.note ?? "")].join(" ").trim());
}

async function sampledSeries(body, kind, n, temperature, signal) {
  const title = kind === "mask" ? "masked" : "exact";
  say("chart-note", `Drawing ${n} ${title} samples…`);
  const parameters = { ...body.parameters, ...UNTRUNCATED, n, temperature, alignment: kind, probabilities: undefined };
  const samples = await samplesFor({ ...body, parameters }, signal);
  // JSON that was closed at the limit is valid, but it is not what the model meant to write.
  const whole = samples.filter((each) => each.valid && !(each.finish_reason in CUT_OFF));
  const usable = whole.filter((each) => kind === "mask" || each.alignment.exact);
  const shares = new Map();
  for (const { generated_text: text } of usable) shares.set(text, (shares.get(text) ?? 0) + 1 / usable.length);
  const warnings = samples.flatMap((each) => each.warnings ?? []);
  if (whole.length < samples.length) {
    warnings.push(`${samples.length - whole.length} of ${n} ${title} samples were cut off, and are left out.`);
  }
  if (usable.length < whole.length) {
    warnings.push(`${whole.length - usable.length} of ${n} samples could not be drawn exactly, and are left out.`);
  }
  return { kind, title, shares, warnings, count: usable.length };
}

async function computedSeries(body, signal) {
  say("chart-note", "Computing the odds…");
  const parameters = { ...body.parameters, probabilities: true, alignment: undefined, temperature: undefined };
  const [reply] = await samplesFor({ ...body, parameters }, signal);
  const share = reply.valid_probability < 0.001 ? "under 0.1%" : percent(reply.valid_probability);
  return {
    kind: "computed",
    title: "computed",
    shares: new Map(Object.entries(reply.probabilities)),
    bounds: new Map(Object.entries(reply.probability_bounds ?? {})),
    warnings: reply.warnings ?? [],
    note: `Computed odds are given that the reply is one of the choices. With no grammar, ${share} of replies are.`,
  };
}

// The rows are the likeliest few, unless they are to stay `inOrder`. A share of `widest` has the longest bar.
function drawChart(chart, series, { inOrder = false, widest } = {}) {
  const texts = new Set(series.flatMap((each) => [...each.shares.keys()]));
  const rows = [...texts].map((text) => ({
    label: visible(text),
    text,
    shares: series.map((each) => each.shares.get(text) ?? 0),
  }));
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  if (!inOrder) rows.sort((a, b) => sum(b.shares) - sum(a.shares));
  if (!inOrder && rows.length > CHART_ROWS) {
    const rare = rows.splice(CHART_ROWS - 1);
    const shares = series.map((_, place) => sum(rare.map((row) => row.shares[place])));
    rows.push({ label: `(${rare.length} others)`, shares });
  }
  widest ??= Math.max(...rows.flatMap((row) => row.shares));
  for (const row of rows) {
    const bars = element("div", "");
    bars.append(...series.map((each, place) => bar(each, row.text, row.shares[place], widest)));
    const line = element("div", "", { role: "row" });
    line.append(element("div", row.label, { role: "rowheader" }), bars);
    chart.append(line);
  }
}

function bar(series, text, share, widest) {
  let caption = percent(share, series.kind === "computed" ? 1 : 0);
  if (series.count === 0) caption = "no samples";
  if (series.bounds?.has(text)) caption = series.bounds.get(text).map((end) => percent(end, 0)).join("–");
  const cell = element("div", caption, { role: "cell", className: series.kind });
  cell.ariaLabel = `${series.title} ${caption}`;
  cell.prepend(element("i", ""));
  cell.firstChild.style.width = `${(80 * share) / widest}%`;
  return cell;
}
