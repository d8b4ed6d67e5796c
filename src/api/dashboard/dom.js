// Builds the page from nodes. Strings only ever become text, so a name cannot become markup.

function build(node, classes, parts) {
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part instanceof Node || typeof part === "string") node.append(part);
    else if (part) Object.entries(part).forEach(([name, value]) => node.setAttribute(name, value));
  }
  return node;
}

/** `html("a.card", {href}, "text", child)`. Parts that are false or null are left out. */
export function html(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, parts);
}

export function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

/** Gives `parent` these children by changing what differs, so focus and scrolling survive. */
export function update(parent, ...children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  wanted.forEach((next, index) => {
    const node = parent.childNodes[index];
    if (!node) parent.append(next);
    else if (node.nodeName !== next.nodeName) node.replaceWith(next);
    else if (node.nodeType === Node.TEXT_NODE) node.data === next.data || (node.data = next.data);
    else if (!node.isEqualNode(next)) {
      node.getAttributeNames().forEach((name) => next.hasAttribute(name) || node.removeAttribute(name));
      for (const { name, value } of next.attributes) node.setAttribute(name, value);
      update(node, ...next.childNodes);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Opens a dialog, and tells whether its form was sent. */
export function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.querySelector("[data-close]").onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "ok")));
}
