// Each float tensor is a bar from its least magnitude to its greatest.
function startPlot() {
  const canvas = find("canvas"), tip = find("#tip"), limits = find("#limits"), unzoom = find("#unzoom");
  const bars = records.filter((each) => each.statistics && each.dtype in LIMITS);
  const places = new Map(bars.map((each, place) => [each, place]));
  const LEFT = 46, TOP = 22, BOTTOM = 22, RIGHT = 104, WIDEST_BAR = 22, WIDE_ENOUGH_FOR_NAMES = 70;
  let first = 0, last = bars.length, dragged = null, pointer = null;

  limits.append(...Object.keys(LIMITS).map((name) => make("option", {}, name)));
  limits.value = data.dtype ?? Object.keys(LIMITS).find((name) => bars.some((each) => each.dtype === name)) ?? "float32";

  const step = () => (canvas.clientWidth - LEFT - RIGHT) / Math.max(last - first, 1);
  const edgeOf = (place) => LEFT + (place - first) * step();
  const placeAt = (x) => Math.min(Math.max(first + Math.floor((x - LEFT) / step()), first), last - 1);

  // The axis reaches only a little past the limits, or one mask of 3e38 would flatten all the rest.
  function decades() {
    const [largest, , least] = LIMITS[limits.value].map(Math.log10);
    const margin = (largest - least) / 12;
    let high = largest + margin, low = least - margin;
    for (const { peak, statistics } of bars.filter((each) => each.peak)) {
      high = Math.max(high, Math.min(Math.log10(peak) + margin / 2, largest + 3 * margin));
      low = Math.min(low, Math.max(Math.log10(statistics.smallest), least - 2 * margin));
    }
    return [low, high];
  }

  function draw() {
    const width = canvas.clientWidth, height = canvas.clientHeight, right = width - RIGHT, floor = height - BOTTOM;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d"), style = getComputedStyle(canvas), colours = {};
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    const use = (name) => (pen.fillStyle = colours[name] ??= style.getPropertyValue(`--${name}`));
    const box = (colour, x, y, across, down) => (use(colour), pen.fillRect(x, y, across, down));
    const write = (colour, text, x, y, align) => (use(colour), (pen.textAlign = align), pen.fillText(text, x, y));
    const [low, high] = decades();
    const level = (decade) => TOP + ((floor - TOP) * (high - Math.min(Math.max(decade, low), high))) / (high - low);
    const levelOf = (value) => level(Math.log10(value));
    const [largest, normal, least] = LIMITS[limits.value].map((each) => Math.round(levelOf(each)));

    function background() {
      box("outside", LEFT, TOP, right - LEFT, largest - TOP);
      box("subnormal", LEFT, normal, right - LEFT, least - normal);
      box("outside", LEFT, least, right - LEFT, floor - least);
      const every = [2, 5, 10, 20, 100].find((each) => (high - low) / each <= 11);
      for (let decade = Math.ceil(low / every) * every; decade <= high; decade += every) {
        box("rule", LEFT, Math.round(level(decade)), right - LEFT, 0.6);
        write("quiet", decade ? `1e${decade}` : "1", LEFT - 6, level(decade), "right");
      }
      for (const group of ["inputs", "constants", "nodes"]) {
        const start = Math.max(bars.findIndex((each) => each.group === group), first);
        const end = Math.min(bars.findLastIndex((each) => each.group === group) + 1, last);
        if (start >= end || step() > WIDE_ENOUGH_FOR_NAMES) continue;
        box("quiet", Math.round(edgeOf(start)), floor, 1, 16);
        if ((end - start) * step() > pen.measureText(group).width + 8) write("quiet", group, edgeOf(start) + 5, floor + 11, "left");
      }
    }

    function bar(record) {
      const isCause = record.verdict === "cause", isCarrier = record.verdict === "carrier";
      const across = Math.max(Math.min(step() * 0.75, WIDEST_BAR), isCause ? 2.5 : 0.8);
      const middle = edgeOf(places.get(record) + 0.5), x = middle - across / 2;
      const [body, cap] = isCause ? ["cause", "cause"] : isCarrier ? ["carrier", "carrier-peak"] : ["clean", "peak"];
      const top = levelOf(record.peak);
      pen.globalAlpha = view.matching.has(record) ? 1 : 0.13;
      if (record.peak) {
        box(body, x, top, across, levelOf(record.statistics.smallest) - top);
        box(cap, x - 0.3, top - 1, across + 0.6, isCause ? 4 : 2);
      }
      if (step() > WIDE_ENOUGH_FOR_NAMES) {
        const most = Math.floor(step() / 7.5), { name } = record;
        write("text", name.length > most ? `\u2026${name.slice(1 - most)}` : name, middle, floor + 11, "center");
      }
      if (isCarrier) box(cap, x, 12, across, 4);
      if (record.verdict === "harmless") {
        pen.strokeStyle = use("quiet");
        pen.stroke(new Path2D(`M${middle - 3} 10h6l-3 6z`));
      }
      if (isCause) {
        // It leads the eye to a bar that is only a dot.
        for (let y = TOP; y < floor; y += 6) box("cause", middle - 0.4, y, 0.8, 2);
        use("cause");
        pen.fill(new Path2D(`M${middle - 6} 5h12l-6 12z`));
      }
      pen.globalAlpha = 1;
    }

    function foreground() {
      let free = 0;
      ["largest", "least normal", "least subnormal"].forEach((name, index) => {
        const y = [largest, normal, least][index], label = Math.max(y, free);
        box(index === 1 ? "quiet" : "cause", LEFT, y, right - LEFT + 4, 1);
        write("text", name, right + 8, label - 6, "left");
        write("quiet", figure(LIMITS[limits.value][index]), right + 8, label + 6, "left");
        free = label + 26;
      });
      // Of those that leave the axis, the first in each stretch gets its figure.
      free = 0;
      for (const record of bars.slice(first, last).filter((each) => Math.log10(each.peak) > high)) {
        const x = edgeOf(places.get(record) + 0.5) + Math.min(step(), WIDEST_BAR) / 2 + 5;
        if (x < free) continue;
        write("cause", `\u2191 ${figure(record.peak)}`, x, TOP + 8, "left");
        free = x + 60;
      }
    }

    background();
    // Where bars share a pixel, the ones that matter go on top.
    const rank = (each) => 4 * view.matching.has(each) + ["clean", "harmless", "carrier", "cause"].indexOf(each.verdict);
    bars.slice(first, last).sort((one, other) => rank(one) - rank(other)).forEach(bar);
    foreground();
    mark();
  }

  // These lie over the canvas, so that a move of the pointer draws no bars.
  function mark() {
    const cover = (element, left, width) => Object.assign(element.style, { left: `${left}px`, width: `${width}px` });
    for (const name of ["hovered", "chosen"]) {
      const place = places.get(view[name]), across = Math.min(step(), WIDEST_BAR + 4) + 8;
      find(`#${name}`).hidden = !(place >= first && place < last);
      cover(find(`#${name}`), edgeOf(place + 0.5) - across / 2, across);
    }
    find("#dragged").hidden = dragged === null;
    cover(find("#dragged"), Math.min(dragged, pointer), Math.abs(pointer - dragged));
  }

  function zoom(start, end) {
    [first, last] = [start, end];
    unzoom.disabled = last - first === bars.length;
    draw();
  }

  // Among thousands of bars, a cause or a match would be too thin to point at.
  function recordAt(x) {
    const distance = (each) => Math.abs(edgeOf(places.get(each) + 0.5) - x);
    const near = bars.slice(placeAt(x - 6), placeAt(x + 6) + 1).sort((one, other) => distance(one) - distance(other));
    const matches = near.filter((each) => view.matching.has(each));
    return (step() < 6 && matches.find((each) => each.verdict === "cause")) || matches[0] || near[0] || null;
  }

  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const record = recordAt((pointer = offsetX));
    update({ hovered: record });
    tip.hidden = !record || dragged !== null;
    if (tip.hidden) return;
    const converted = record.converted ? [make("div", {}, `${data.dtype}: ${range(record.converted)}`)] : [];
    tip.replaceChildren(heading(record), `${record.dtype}: ${range(record.statistics)}`, ...converted);
    tip.style.left = `${offsetX > canvas.clientWidth / 2 ? offsetX - tip.offsetWidth - 14 : offsetX + 14}px`;
    tip.style.top = `${offsetY + 14}px`;
  };
  canvas.onpointerleave = canvas.onpointercancel = () => {
    tip.hidden = true;
    dragged = null;
    update({ hovered: null });
  };
  canvas.onpointerdown = ({ offsetX, button, pointerId }) => {
    if (button !== 0) return;
    dragged = pointer = offsetX;
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointerup = ({ offsetX }) => {
    const start = dragged;
    dragged = null;
    if (start === null || !bars.length) return;
    if (Math.abs(offsetX - start) < 6) return update({ chosen: recordAt(offsetX) });
    zoom(placeAt(Math.min(start, offsetX)), placeAt(Math.max(start, offsetX)) + 1);
    update({ hovered: null });
  };
  unzoom.onclick = canvas.ondblclick = () => zoom(0, bars.length);
  limits.onchange = draw;
  new ResizeObserver(draw).observe(canvas);

  view.listeners.push(({ chosen, matching, isDark }) => {
    const place = places.get(chosen), span = last - first;
    if (place < first || place >= last) {
      const start = Math.min(Math.max(place - (span >> 1), 0), bars.length - span);
      zoom(start, start + span);
    }
    if (matching || isDark !== undefined) draw();
    mark();
  });
}
