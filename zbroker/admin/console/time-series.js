// In-memory time series for the charts: recent samples of the broker and of the most recently viewed destinations.

const RETENTION_MS = 10 * 60_000;
const GAP_THRESHOLD_MS = 20_000;
const MAX_SERIES = 20;
const samplesByKey = new Map();

export const getSamples = (seriesKey) => samplesByKey.get(seriesKey) ?? [];

export function recordSample(seriesKey, values) {
  const time_ms = Date.now();
  const samples = getSamples(seriesKey).filter((sample) => sample.time_ms > time_ms - RETENTION_MS);
  samples.push({ ...values, time_ms, followsGap: time_ms - samples.at(-1)?.time_ms > GAP_THRESHOLD_MS });
  samplesByKey.delete(seriesKey);
  samplesByKey.set(seriesKey, samples);
  if (samplesByKey.size > MAX_SERIES) samplesByKey.delete(samplesByKey.keys().next().value);
}
