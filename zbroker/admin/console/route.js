// Hash routing. The view and its parameters are in the URL, as #/VIEW?NAME=VALUE, so that history and links work.

export function getCurrentRoute() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view: view || "overview", params: Object.fromEntries(new URLSearchParams(query)) };
}

export function buildQueryString(params) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return query && `?${query}`;
}

export const buildHref = (view, params = {}) => `#/${view}${buildQueryString(params)}`;

/** Change the current view's parameters and reset its offset, without adding a history entry. */
export function updateRouteParams(changes) {
  const { view, params } = getCurrentRoute();
  location.replace(buildHref(view, { ...params, offset: 0, ...changes }));
}
