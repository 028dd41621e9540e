// Only the rows in sight are in the document, so that many thousands stay quick.
function startTable() {
  const frame = find("#records"), body = find("#records tbody"), search = find("#search");
  const ROW_HEIGHT = 26, VERDICTS = ["unobserved", "clean", "harmless", "carrier", "cause"];
  const tally = (value) => (value === null ? "" : value >= 1e6 ? figure(value) : count(value));
  const text = (title, width, value, more) => ({ title, width, value, spell: String, className: "text", ...more });
  const number = (title, width, value, more) => ({ title, width, value, spell: figure, direction: -1, ...more });
  const elements = (title, value, more) => number(title, 58, value, { spell: tally, ...more });
  const isTooLarge = (value) => value > data.tolerance;

  const headroom = number("headroom", 86, (each) => each.headroom, {
    direction: 1, isBad: (value) => value < 1, help: "The type's largest number over the greatest magnitude",
  });
  const groups = [
    ["", [
      number("#", 50, (each) => each.number, { spell: String, direction: 1 }),
      text("name", null, (each) => each.title, { className: "text name" }),
      text("operator", 110, (each) => each.operator),
      text("verdict", 150, (each) => each.state, { order: (each) => VERDICTS.indexOf(each.verdict), direction: -1 }),
    ]],
    ["as it is", [
      text("type", 66, (each) => each.dtype ?? ""),
      number("min", 68, (each) => each.statistics?.minimum, { direction: 1 }),
      number("max", 68, (each) => each.statistics?.maximum),
      number("least", 68, (each) => each.statistics?.smallest, { direction: 1, help: "The least magnitude but 0" }),
      elements("zeros", (each) => each.statistics?.zeros),
      ...(data.dtype ? [] : [
        elements("NaN", (each) => each.statistics?.nan, { isBad: Boolean }),
        elements("Inf", (each) => each.statistics?.inf, { isBad: Boolean }),
        headroom,
      ]),
    ]],
  ];
  if (data.dtype) {
    groups.splice(1, 0, [`in ${data.dtype}`, [
      headroom,
      elements("NaN", (each) => each.converted?.nan, { isBad: Boolean }),
      elements("Inf", (each) => each.converted?.inf, { isBad: Boolean }),
      elements("to 0", (each) => each.converted && each.underflows, { help: "Values that round to zero" }),
      number("error", 68, (each) => each.error, { isBad: isTooLarge, help: "With what it inherits" }),
      number("own error", 86, (each) => each.own_error, { isBad: isTooLarge, help: "On sound operands" }),
    ]]);
  }
  const columns = groups.flatMap(([, members]) => members);
  for (const [, [column]] of groups.slice(1)) column.className = `${column.className ?? ""} first`;

  const filters = {
    all: () => true,
    causes: (each) => each.verdict === "cause",
    carriers: (each) => each.verdict === "carrier",
    nodes: (each) => each.group === "nodes",
    constants: (each) => each.group === "constants",
    floats: (each) => each.dtype in LIMITS,
  };
  let filter = "all", sorting = columns[0], direction = 1, rows = records, elementsOf = new Map();

  function cell(record, column) {
    const value = column.value(record) ?? null;
    const tone = column.order ? record.verdict : column.isBad?.(value ?? NaN) ? "cause" : value === 0 ? "quiet" : "";
    const content = column.spell(value);
    const className = `${column.className ?? ""} ${tone}`;
    return make("td", { className, title: value ?? "" }, make("bdi", { dir: "ltr" }, content));
  }

  function row(record) {
    const events = { onclick: () => update({ chosen: record }), onpointerenter: () => update({ hovered: record }) };
    return make("tr", events, ...columns.map((column) => cell(record, column)));
  }

  function mark() {
    for (const [record, element] of elementsOf) {
      element.className = record === view.chosen ? "chosen" : record === view.hovered ? "hovered" : "";
    }
  }

  function draw() {
    const start = Math.min(Math.max(Math.floor(frame.scrollTop / ROW_HEIGHT) - 10, 0), rows.length);
    const shown = rows.slice(start, start + Math.ceil(Math.max(innerHeight, 300) / ROW_HEIGHT) + 20);
    const gap = (length) => make("tr", { ariaHidden: "true", style: `height: ${length * ROW_HEIGHT}px` });
    elementsOf = new Map(shown.map((each) => [each, elementsOf.get(each) ?? row(each)]));
    body.replaceChildren(gap(start), ...elementsOf.values(), gap(rows.length - start - shown.length));
    mark();
  }

  const collator = new Intl.Collator("en", { numeric: true });
  function compare(one, other) {
    const [a, b] = [one, other].map((each) => (sorting.order ?? sorting.value)(each) ?? null);
    // Empty cells go last either way.
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
  }

  function arrange() {
    const words = search.value.toLowerCase().split(/\s+/);
    rows = records.filter(filters[filter]).filter((each) => {
      each.words ??= [each.title, each.tensor, each.operator, each.dtype, each.state].join(" ").toLowerCase();
      return words.every((word) => each.words.includes(word));
    });
    rows.sort(compare);
    for (const column of columns) {
      column.heading.ariaSort = column !== sorting ? null : direction > 0 ? "ascending" : "descending";
    }
    for (const button of find("#filters").children) button.ariaPressed = String(button.value === filter);
    find("#count").textContent = `${count(rows.length)} of ${counted(records.length, "tensor")}`;
    frame.scrollTop = 0;
    draw();
    update({ matching: new Set(rows) });
  }

  function reveal(record) {
    if (!view.matching.has(record)) {
      [filter, search.value] = ["all", ""];
      arrange();
    }
    const top = rows.indexOf(record) * ROW_HEIGHT - frame.scrollTop;
    const room = frame.clientHeight - find("#records thead").offsetHeight - ROW_HEIGHT;
    const isNear = top >= -ROW_HEIGHT && top <= room + ROW_HEIGHT;
    const shift = isNear ? top - Math.min(Math.max(top, 0), room) : top - Math.floor(room / 2 / ROW_HEIGHT) * ROW_HEIGHT;
    if (!shift) return;
    frame.scrollTop += shift;
    draw();
  }

  for (const column of columns) {
    const onclick = () => {
      direction = column === sorting ? -direction : (column.direction ?? 1);
      sorting = column;
      arrange();
    };
    const button = make("button", { type: "button", title: column.help ?? "", onclick }, column.title);
    column.heading = make("th", { className: column.className ?? "", scope: "col" }, button);
    find("#records colgroup").append(make("col", { style: column.width ? `width: ${column.width}px` : "" }));
  }
  find("#records table").style.minWidth = `${columns.reduce((sum, each) => sum + (each.width ?? 270), 0)}px`;
  find("#records thead").append(
    make("tr", {}, ...groups.map(([title, { length }]) => make("th", { colSpan: length, className: title && "group" }, title))),
    make("tr", {}, ...columns.map((column) => column.heading)),
  );
  for (const [value, test] of Object.entries(filters)) {
    const { length } = records.filter(test), onclick = () => ((filter = value), arrange());
    find("#filters").append(make("button", { type: "button", value, onclick, disabled: !length }, `${value} ${count(length)}`));
  }
  search.oninput = arrange;
  frame.onscroll = draw;
  addEventListener("resize", draw);
  frame.onpointerleave = () => update({ hovered: null });
  frame.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key], next = rows[rows.indexOf(view.chosen) + step];
    if (step) event.preventDefault();
    if (next) update({ chosen: next });
  };
  view.listeners.push(({ chosen }) => (chosen && reveal(chosen), mark()));
  arrange();
}
