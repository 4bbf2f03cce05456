// A minimal virtual DOM. Strings become only text nodes or attribute values, which prevents markup injection.
// Unchanged nodes are not modified, so a refresh preserves focus, selection and scroll position.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const renderedState = new WeakMap();

/** The tag, attributes and children of an element to render. */
class VirtualNode {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

/** Hyperscript: h("td.number", {onclick}, ...children). A `key` attribute identifies a child across reordering. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const classNames = [...classes, attributes.class].filter(Boolean).join(" ");
  return new VirtualNode(tag, { ...attributes, class: classNames || null }, children);
}

export function patchElement(parent, ...children) {
  const selection = getSelection();
  patchChildren(parent, children, selection.isCollapsed ? document.activeElement : selection.anchorNode);
}

function patchChildren(parent, children, activeNode) {
  const unusedNodes = new Map([...parent.childNodes].map((node) => [renderedState.get(node)?.key ?? node, node]));
  const keys = new Set();
  const nodes = children.flat(Infinity).map((child, index) => {
    const isElement = child instanceof VirtualNode;
    let key = isElement ? `${child.tag} ${child.attributes.key ?? `#${index}`}` : `${index}`;
    while (keys.has(key)) key += " duplicate";
    keys.add(key);
    const node = unusedNodes.get(key) ?? (isElement ? createElement(parent, child.tag) : new Text());
    unusedNodes.delete(key);
    if (isElement) updateElement(node, child, activeNode);
    else if (node.data !== toText(child)) node.data = toText(child);
    renderedState.set(node, { key, attributes: child?.attributes });
    return node;
  });
  for (const node of unusedNodes.values()) node.remove();
  reorderChildren(parent, nodes, activeNode);
}

const toText = (child) => (child === false ? "" : String(child ?? ""));

function createElement(parent, tag) {
  const isSvg = tag === "svg" || parent.namespaceURI === SVG_NAMESPACE;
  return isSvg ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
}

function updateElement(element, { attributes, children }, activeNode) {
  const previousAttributes = renderedState.get(element)?.attributes ?? {};
  // The options of a <select> must exist before its value is set.
  patchChildren(element, children, activeNode);
  for (const name of Object.keys({ ...previousAttributes, ...attributes })) {
    const value = attributes[name];
    if (name === "key" || value === previousAttributes[name]) continue;
    if (name === "checked") element.checked = value;
    else if (name.startsWith("on")) element[name] = value;
    else if (name === "value" && element.matches("input, select")) {
      if (element !== document.activeElement) element.value = value ?? "";
    } else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

function reorderChildren(parent, nodes, activeNode) {
  // Moving a node clears the focus and selection inside it, so the nodes around `activeNode` move instead.
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    if (node === nextNode || node.contains(activeNode)) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}
