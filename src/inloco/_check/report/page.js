const isAbout = (finding, record) => finding.scope === record.scope && finding.tensor === record.tensor;

// Each entry is a tag, a sentence and the record that a click on it chooses.
function list(element, entries, className) {
  for (const [tag, sentence, record] of entries) {
    const onclick = () => {
      update({ chosen: record });
      find("#detail").scrollIntoView({ block: "nearest" });
    };
    const button = make("button", { type: "button", disabled: !record, onclick }, make("span", { className }, tag), sentence);
    element.append(make("li", {}, button));
  }
}

function fold(details, title, entries) {
  details.hidden = !entries.length;
  details.firstChild.textContent = title;
  list(details.lastChild, entries, "quiet");
}

function showSummary() {
  const entry = (finding) => [finding.trouble, finding.message, records.find((each) => isAbout(finding, each))];
  const named = ({ scope, name }) => records.find((each) => each.scope === scope && each.name === name);
  document.title = `${data.model}: ${data.headline}`;
  for (const name of ["model", "headline", "others", "advice", "version"]) find(`#${name}`).textContent = data[name];
  find("#headline").className = data.faults.length ? "cause" : "good";
  list(find("#faults"), data.faults.map(entry), "cause");
  if (!data.faults.length) find("#faults").append(make("li", { className: "good" }, "None on these inputs."));
  fold(find("#remarks"), `${counted(data.remarks.length, "remark")}, harmless on these inputs`, data.remarks.map(entry));

  const line = (tag, name, cells, isBad) =>
    make("tr", {}, make(tag, { className: "text" }, name), ...cells.map((each, index) =>
      make(tag, { className: isBad && index === cells.length - 1 ? "cause" : "" }, each)));
  const titles = data.dtype ? [`in ${data.dtype}`, "largest difference", "error"] : [];
  find("#outputs").append(make("thead", {}, line("th", "output", ["as it is", ...titles])));
  for (const each of data.outputs) {
    const error = `${figure(each.error)}, ${each.error > data.tolerance ? "over" : "within"} ${data.tolerance}`;
    const difference = Number.isFinite(each.error) ? figure(each.largest_difference) : "";
    const converted = data.dtype ? [range(each.converted), difference, error] : [];
    find("#outputs").append(line("td", each.name, [range(each.statistics), ...converted], each.error > data.tolerance));
  }

  find("#fixing").append(...data.fixing.map((each) => make("p", {}, each)));
  const { kept = [], clamped = [] } = data.fix ?? {};
  fold(find("#kept"), "What the fix kept in float32, or clamped", [
    ...clamped.map((each) => ["clamped", `${each.name}: ${figure(each.before)} became ${figure(each.after)}`, named(each)]),
    ...kept.map((each) => ["kept", `${each.name} (${each.operator}): ${each.reason}`, named(each)]),
  ]);
}

function showDetail() {
  const record = view.chosen, lines = [];
  if (!record) return find("#detail").replaceChildren(make("span", { className: "quiet" }, "Click a bar or a row for its figures."));
  const { statistics, converted } = record;
  const optional = (label, value) => (value === null ? "" : `; ${label} ${figure(value)}`);
  if (statistics) {
    const zeros = `${counted(statistics.zeros, "zero")} in ${counted(statistics.count, "element")}`;
    lines.push(`${record.dtype}: ${range(statistics)}${optional("least magnitude", statistics.smallest)}; ${zeros}`);
  } else {
    lines.push("These inputs never reached it.");
  }
  if (converted) {
    const lost = `${count(record.overflows)} too large, and ${count(record.underflows)} rounded to zero`;
    lines.push(`${data.dtype}: ${range(converted)}; ${lost}${optional("error", record.error)}${optional("own error", record.own_error)}`);
  }
  lines.push(...[...data.faults, ...data.remarks].filter((each) => isAbout(each, record)).map((each) => each.message));
  find("#detail").replaceChildren(heading(record), ...lines.map((each) => make("div", {}, each)));
}

function startTheme() {
  const preference = matchMedia("(prefers-color-scheme: dark)"), { classList } = document.documentElement;
  const apply = (isDark) => (classList.toggle("dark", isDark), update({ isDark }));
  preference.onchange = () => apply(preference.matches);
  find("#theme").onclick = () => apply(!classList.contains("dark"));
  apply(preference.matches);
}

showSummary();
view.listeners.push((changes) => "chosen" in changes && showDetail());
startTheme();
startTable();
startPlot();
update({ chosen: records.find((each) => data.faults.length && isAbout(data.faults[0], each)) ?? null });
