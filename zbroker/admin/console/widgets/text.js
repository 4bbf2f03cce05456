// Renders untrusted text: isolates it from bidirectional reordering, and shows invisible characters as code points.

import { h } from "../dom.js";

// ZWNJ and ZWJ are not escaped, because Persian and emoji need them.
const INVISIBLE_PATTERN = /((?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}])/u;
const BLOCK_INVISIBLE_PATTERN = new RegExp(`(?![\\n\\t]|\\r\\n)${INVISIBLE_PATTERN.source}`, "u");
const MAX_ESCAPE_ELEMENTS = 500;

const formatCodePoint = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;

function renderEscaped(value, pattern) {
  const parts = String(value).split(pattern);
  // An element for each of many thousands of control characters would freeze the page.
  if (parts.length > 2 * MAX_ESCAPE_ELEMENTS)
    return parts.map((part, index) => (index % 2 ? `‹${formatCodePoint(part)}›` : part)).join("");
  return parts.map((part, index) => (index % 2 ? h("span.control-character", {}, formatCodePoint(part)) : part));
}

export const renderText = (value) => h("bdi", {}, renderEscaped(value, INVISIBLE_PATTERN));
export const renderCode = (value) => h("code", {}, renderText(value));
export const renderCodeBlock = (value, label) =>
  h("pre", { tabindex: 0, role: "group", "aria-label": label }, renderEscaped(value, BLOCK_INVISIBLE_PATTERN));

/** Return an escaped string, for titles and attributes, which cannot contain elements. */
export const escapeInvisible = (value) =>
  String(value).replace(new RegExp(INVISIBLE_PATTERN, "gu"), (character) => `‹${formatCodePoint(character)}›`);
