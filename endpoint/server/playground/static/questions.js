// The answers to questions, each with a chart of its labels' odds.
async function askQuestions(body, signal) {
  const began = performance.now();
  clearAnswer();
  $("verdict").append(badge("asking…"));
  let reply;
  try {
    reply = await orSay(CONNECTION_LOST, (await post(body, signal)).json());
  } catch (error) {
    showFailure(signal);
    throw error;
  }
  const seconds = ((performance.now() - began) / 1000).toFixed(1);
  $("verdict").replaceChildren(badge(`${reply.usage.input_tokens} tokens read in ${seconds} s`));
  $("answers").append(...reply.answers.map((answer, place) => answerFigure(answer, body.questions[place])));
  say("warnings", (reply.warnings ?? []).join("\n"));
}

function answerFigure(answer, question) {
  const { verdict, odds } = readAnswer(answer);
  const badges = element("div", "", { className: "badges" });
  badges.append(badge(verdict, "verdict"));
  if ("confidence" in answer) badges.append(badge(`confidence ${percent(answer.confidence, 0)}`));
  if (answer.accepted === true) badges.append(badge("accepted", "good"));
  if (answer.accepted === false) badges.append(badge("not accepted", "bad"));
  const title = typeof question.instructions === "string" ? question.instructions : (answer.name ?? answer.type);
  const caption = element("figcaption", "", { className: "heading" });
  caption.append(element("span", title), badges);
  const chart = element("div", "", { className: "chart", role: "table", ariaLabel: title });
  // A score's levels have an order of their own, and every bar is on one scale, so that questions compare.
  const series = [{ kind: "computed", title: "computed", shares: new Map(odds) }];
  drawChart(chart, series, { inOrder: answer.type !== "choice", widest: 1 });
  const figure = element("figure", "");
  figure.append(caption, chart);
  return figure;
}

// The answer in a word, and each label with its probability. No two labels may read alike.
function readAnswer(answer) {
  if (answer.type === "predicate") {
    const odds = [["yes", answer.probability], ["no", 1 - answer.probability]];
    return { verdict: answer.probability > 0.5 ? "yes" : "no", odds };
  }
  if (answer.type === "score") {
    const odds = answer.probabilities.map(({ value, label, probability }) => [`${value} ${label}`, probability]);
    return { verdict: `score ${answer.score.toFixed(2)}`, odds };
  }
  const hasBooleans = answer.probabilities.some(({ value }) => typeof value === "boolean");
  const named = (value) => (hasBooleans ? JSON.stringify(value) : value);
  const odds = answer.probabilities.map(({ value, probability }) => [named(value), probability]);
  return { verdict: visible(named(answer.choice)), odds };
}
