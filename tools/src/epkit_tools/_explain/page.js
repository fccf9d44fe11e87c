"use strict";
// Names come from the model. They go into text nodes, never into markup.

const report = JSON.parse(document.getElementById("report").textContent);

const COLORS = ["#2468c8", "#b85c00", "#1a7f52", "#8250df", "#b03078", "#0b7c8c", "#76701c"];
const CORE_COLOR = "#6e7781";
const PAGE_SIZE = 200;
const LANE_HEIGHT = 64;
const BOX_HEIGHT = 30;
const BOX_GAP = 26;

const unsupported = new Set(report.obstacles.flatMap(({ nodes }) => nodes));
const blocked = new Set(report.blocked);

function runnerOf({ name, provider }) {
  if (unsupported.has(name)) return "nobody";
  return blocked.has(name) ? "undecided" : provider ?? "core";
}

const byId = (id) => document.getElementById(id);
const colorOf = (provider) =>
  COLORS[report.providers.indexOf(provider) % COLORS.length] ?? CORE_COLOR;
const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(byId("picture").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function providerLabel(provider) {
  const dot = element("span", "dot");
  dot.style.background = colorOf(provider);
  return element("span", "provider", dot, provider ?? "core");
}

const cell = (...children) => element("td", "", ...children);
const row = (...cells) => element("tr", "", ...cells);

function fill(body, rows, whenEmpty) {
  const fragment = document.createDocumentFragment();
  for (const each of rows) fragment.append(each);
  if (!rows.length) {
    const only = element("td", "quiet", whenEmpty);
    only.colSpan = body.parentElement.tHead.rows[0].cells.length;
    fragment.append(row(only));
  }
  body.replaceChildren(fragment);
}

// The node table shows what matches both the search and the selection, a page at a time.

const searchTexts = report.nodes.map((node) =>
  [
    node.name, node.op, runnerOf(node), node.precision, node.partition, node.origin, node.runs_on,
    ...node.inputs, ...node.outputs, ...node.refusals.map((refusal) => refusal.reason),
  ].join("\n").toLowerCase());
let selection = null;
let shown = PAGE_SIZE;

function nodeRow(node) {
  const refusals = node.refusals.map(
    (refusal) => element("div", "", `${refusal.provider}: ${refusal.reason}`));
  const name = cell(node.name);
  name.title = `reads ${node.inputs.join(", ")}\nwrites ${node.outputs.join(", ")}`;
  return row(
    name, cell(node.op), cell(providerLabel(runnerOf(node))), cell(node.precision ?? ""),
    cell(node.partition ?? "", node.on_host ? " (on the host)" : "",
      node.runs_on ? ` (on ${node.runs_on})` : ""),
    cell(...refusals));
}

function showNodes(limit = PAGE_SIZE) {
  shown = limit;
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = report.nodes.filter((node, index) =>
    (!selection || selection.includes(node)) &&
    words.every((word) => searchTexts[index].includes(word)));
  fill(byId("nodes"), matches.slice(0, shown).map(nodeRow), "No node matches.");
  byId("matches").textContent =
    `${matches.length.toLocaleString("en")} of ${counted(report.nodes.length, "node")}`;
  byId("more").hidden = matches.length <= shown;
}

function select(chosen) {
  selection?.target.classList.remove("selected");
  selection = chosen;
  selection?.target.classList.add("selected");
  byId("selection").hidden = !selection;
  byId("selection").textContent = selection ? `${selection.label} \u00d7` : "";
  showNodes();
  if (selection) byId("search").scrollIntoView({ block: "nearest" });
}

function selectable(target, label, includes) {
  const toggle = () => select(selection?.target === target ? null : { target, label, includes });
  target.classList.add("clickable");
  target.addEventListener("click", toggle);
  if (target.tagName !== "BUTTON") {
    target.setAttribute("tabindex", "0");
    target.addEventListener("keydown", (event) => event.key === "Enter" && toggle());
  }
  return target;
}

function showHeader() {
  const counts = new Map(Object.entries(report.counts));
  const total = [...counts.values()].reduce(
    (sum, count) => sum + count, unsupported.size + blocked.size);
  document.title = `${report.title} - epkit explain`;
  byId("title").textContent = report.title;
  byId("totals").textContent = [
    counted(total, "node"),
    counted(report.partitions.length, "partition"),
    `${counted(report.copies.length, "copy", "copies")} between devices`,
  ].join(", ");
  for (const provider of report.providers) {
    const count = counts.get(provider) ?? 0;
    const button = element("button", "", providerLabel(provider), `: ${counted(count, "node")}`);
    byId("legend").append(selectable(button, provider, (node) => node.provider === provider));
    if (count) {
      const share = element("div");
      Object.assign(share.style, { flexGrow: count, background: colorOf(provider) });
      byId("shares").append(share);
    }
  }
  for (const { nodes, cause, remedy } of report.obstacles) {
    const lead = element("strong", "", `Cannot run: ${counted(nodes.length, "node")}`);
    const item = element("li", "obstacle", lead, `: ${cause}. Remedy: ${remedy}.`);
    const names = new Set(nodes);
    byId("fallbacks").append(selectable(item, "cannot run", (node) => names.has(node.name)));
  }
  for (const { provider, cause, remedy } of report.fallbacks) {
    const lead = element("strong", "", `Fallback: ${provider}`);
    byId("fallbacks").append(element("li", "", lead, ` ${cause}. Remedy: ${remedy}.`));
  }
  for (const text of report.caveats) {
    byId("fallbacks").append(element("li", "", element("strong", "", "Caveat:"), ` ${text}`));
  }
  for (const text of report.fragmentation) {
    byId("fallbacks").append(element("li", "", element("strong", "", "Fragmented:"), ` ${text}`));
  }
}

// Boxes get room for their label, and share whatever width is left by their number of nodes.
function layOut(lanes, available) {
  const least = report.partitions.map(({ nodes }) => 16 + 8 * String(nodes.length).length);
  const needed = least.reduce((sum, width) => sum + width + BOX_GAP, BOX_GAP);
  const spare = Math.max(available - needed, 0);
  const total = report.partitions.reduce((sum, { nodes }) => sum + nodes.length, 0);
  let left = BOX_GAP;
  const boxes = report.partitions.map(({ provider, nodes }, index) => {
    const width = least[index] + (spare * nodes.length) / total;
    const box = { left, width, middle: (lanes.indexOf(provider) + 0.5) * LANE_HEIGHT };
    left += width + BOX_GAP;
    return box;
  });
  return { boxes, width: Math.floor(left) };
}

function linkShape({ source, target, values, copied }, boxes) {
  const [from, to] = [boxes[source], boxes[target]];
  const [start, end] = [from.left + from.width, to.left];
  const pull = Math.min((end - start) / 2, 60);
  // A link within a lane arches over the partitions between its ends.
  const arch = from.middle === to.middle && target > source + 1 ? BOX_HEIGHT * 1.1 : 0;
  const d = `M${start},${from.middle} C${start + pull},${from.middle - arch} ` +
    `${end - pull},${to.middle - arch} ${end},${to.middle}`;
  const tip = shape("title", {}, values.join(", "));
  return shape("path", { d, class: copied ? "link copied" : "link" }, tip);
}

function partitionShape({ name, provider, nodes }, { left, width, middle }) {
  const described = `${name}: ${counted(nodes.length, "node")}`;
  const caption = width > 8 * described.length + 12 ? described : String(nodes.length);
  const box = { x: left, y: middle - BOX_HEIGHT / 2, width, height: BOX_HEIGHT, rx: 5 };
  const group = shape("g", { class: "partition", role: "button" },
    shape("title", {}, described),
    shape("rect", { ...box, fill: colorOf(provider) }),
    shape("text", { x: left + width / 2, y: middle }, caption));
  return selectable(group, name, (node) => node.partition === name);
}

function showPicture() {
  const used = new Set(report.partitions.map(({ provider }) => provider));
  const lanes = report.providers.filter((provider) => used.has(provider));
  const picture = byId("picture");
  lanes.forEach((provider, lane) => {
    const label = element("div", "", providerLabel(provider));
    label.style.height = `${LANE_HEIGHT}px`;
    byId("lanes").append(label);
    if (lane % 2 === 0) {
      const band = { y: lane * LANE_HEIGHT, width: "100%", height: LANE_HEIGHT, class: "lane" };
      picture.append(shape("rect", band));
    }
  });
  const { boxes, width } = layOut(lanes, picture.parentElement.clientWidth - 1);
  picture.setAttribute("width", width);
  picture.setAttribute("height", lanes.length * LANE_HEIGHT);
  for (const link of report.links) picture.append(linkShape(link, boxes));
  report.partitions.forEach((each, index) => picture.append(partitionShape(each, boxes[index])));
}

function reasonRow(provider, { reason, nodes }) {
  const count = element("td", "number", nodes.length.toLocaleString("en"));
  const names = new Set(nodes);
  const includes = (node) => names.has(node.name) || names.has(node.origin);
  return selectable(row(cell(providerLabel(provider)), count, cell(reason)), reason, includes);
}

const copyRow = ({ value, source, target }, index) =>
  row(
    cell(value), cell(providerLabel(source)), cell(providerLabel(target)),
    element("td", "number", report.sizes[index]));

function showIfAny(id, rows) {
  fill(byId(id), rows, "");
  byId(id).closest("section").hidden = !rows.length;
}

showHeader();
const refusalRows = report.refusals.map((group) => reasonRow(group.provider, group));
fill(byId("refusals"), refusalRows, "No provider refused a node.");
fill(byId("copies"), report.copies.map(copyRow), "None.");
showIfAny("timings", report.timings.map((texts) => row(...texts.map((text) => cell(text)))));
showIfAny("moves", report.moves.map((move) => reasonRow(move.source, move)));
showIfAny("dropped", report.dropped_claims.map((claim) => reasonRow(claim.provider, claim)));
byId("search").value = new URLSearchParams(location.hash.slice(1)).get("search") ?? "";
byId("search").addEventListener("input", () => showNodes());
byId("selection").addEventListener("click", () => select(null));
byId("more").addEventListener("click", () => showNodes(shown + 5 * PAGE_SIZE));
showNodes();
showPicture();
