// Numbers, times and commands, as people read them.

import { h } from "./dom.js";

export const MIB = 2 ** 20;
export const MODES = { read_write: "rw", read_only: "ro", copy_on_write: "cow" };

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  const value = count / 1024 ** power;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

const stamp = (when, text) =>
  h("time", { datetime: when, title: new Date(when).toLocaleString() }, text);

export function relative(when) {
  const seconds = (Date.now() - Date.parse(when)) / 1000;
  if (Math.abs(seconds) < 10) return stamp(when, "now");
  return stamp(when, seconds > 0 ? `${duration(seconds)} ago` : `in ${duration(-seconds)}`);
}

const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
export const clock = (when) => stamp(when, CLOCK.format(new Date(when)));

export const shape = ({ vcpu, memory_mib }) => `${vcpu} vCPU · ${bytes(memory_mib * MIB)}`;

/** An id begins with the time, so it is the end that tells two apart. */
export const shortId = (id) => `${id.split("_")[0]}_…${id.slice(-8)}`;

export const shortDigest = (digest) => digest?.replace(/^\w+:/, "").slice(0, 12);

export function commandLine(argv) {
  if (argv.length === 3 && /^(\/bin\/)?(ba)?sh$/.test(argv[0]) && argv[1] === "-c") return argv[2];
  const quoted = (word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  return argv.map(quoted).join(" ");
}
