// Building blocks. Whatever comes from the run enters the page as text, never as markup.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

// `kind` is a tag with optional classes, as in "p.muted". Children that are empty or false are left out.
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

const having = (properties, made) => Object.assign(made, properties);
const link = (href, ...children) => having({ href }, element("a", children));
const tag = (tone, text) => text && element(`span.tag.${tone}`, text);
const muted = (...children) => element("p.muted", children);
const section = (id, title, ...children) => having({ id }, element("section", element("h2", title), children));
const row = (kind, cells) => element("tr", cells.map((cell) => element(kind, cell)));
const table = (kind, header, rows) => element(kind, element("thead", row("th", header)), element("tbody", rows));
// With a tab stop, so that the arrow keys can scroll it.
const scrolling = (child) => having({ tabIndex: 0 }, element("div.scroll", child));

const distinct = (values) => [...new Set(values)].filter(Boolean);
const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
const figure = (number) => (number < 1e4 ? String(number) : number.toExponential(1).replace("+", ""));
const baseName = (place) => place.split(/[\\/]/).pop();
const opName = (op) => (op === "*" ? "several ops" : op);
const isPlain = (transform) => !transform || transform === "none" || transform === "*";
const opLabel = ({ op, transform }) => (isPlain(transform) ? opName(op) : `${transform} of ${opName(op)}`);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

// Fills `parent` a page at a time, which keeps thousands of items quick. Returns the button for the next page.
function paged(parent, items, make, size) {
  const button = having({ pages: 0 }, element("button.more"));
  button.extend = () => {
    const made = items.slice(size * button.pages++, size * button.pages).map(make);
    const left = items.length - size * button.pages;
    parent.append(...made);
    having({ hidden: left <= 0, textContent: `Show more (${left} left)` }, button);
    return made;
  };
  button.onclick = () => button.extend()[0].querySelector("summary, a")?.focus();
  button.extend();
  return button;
}
