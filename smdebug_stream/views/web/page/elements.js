// Builds the page's elements. Whatever is given as a child is text, and never markup.

/** `h("p.note", { hidden: true }, "text", child)`. The properties may be left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

/** Replaces an element's children, unless they are the same. The focus stays where it was. */
function fill(element, ...children) {
  const fresh = h("div", ...children);
  if (fresh.innerHTML === element.innerHTML) return;
  const controls = () => [...element.querySelectorAll("a, button, input, select, summary")];
  const focused = controls().indexOf(document.activeElement);
  element.replaceChildren(...fresh.childNodes);
  controls()[focused]?.focus({ preventScroll: true });
}

function counted(number, thing) {
  return `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
}

function tag(level, text) {
  return h(`span.tag.${level}`, text);
}

function note(text) {
  return h("p.note", text);
}

/** A labelled menu. `choices` maps values to their words. */
function menu(label, choices, chosen, onChoice) {
  const options = Object.entries(choices).map(([value, words]) =>
    h("option", { value, defaultSelected: value === String(chosen) }, words),
  );
  const select = h("select", { onchange: () => onChoice(select.value) }, options);
  return h("label.control", h("span", label), select);
}

/** A search field that is bound to the address. */
function searchField(label, placeholder) {
  let timer;
  const input = h("input", { type: "search", placeholder, value: place.search ?? "" });
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => go({ search: input.value, page: null }, { replace: true }), 200);
  };
  return h("label.control", h("span", label), input);
}

/** A line of an alert's message, with what it has in backticks as code. */
function messageLine(text) {
  const parts = text.split(/`([^`]+)`/);
  return h(
    "p.lines",
    parts.map((part, index) => (index % 2 ? h("code", part) : part)),
  );
}
