import { get } from "../../api.js";
import { h } from "../../dom.js";
import { MIB, bytes } from "../../format.js";
import { poll } from "../../live.js";
import { card } from "../../parts/blocks.js";
import { plot } from "../../parts/plot.js";

export function usageCard(box) {
  const cpu = plot("CPU", (percent) => `${Math.round(percent)}%`);
  const memory = plot("Memory", bytes);
  let before = null;

  async function sample() {
    if (!["running", "paused"].includes(box.latest.state)) return null;
    try {
      return { ...(await get(`${box.path}/stats`, box.signal)), at: performance.now() };
    } catch (error) {
      if ([409, 503].includes(error.status)) return null; // Its VM has just gone.
      throw error;
    }
  }

  poll(2, box.signal, async () => {
    const now = await sample();
    const { vcpu, memory_mib } = box.latest.resolved_resources;
    // A new VM counts from zero again.
    const used = now && before ? now.cpu_usage_usec - before.cpu_usage_usec : -1;
    cpu.add(used < 0 ? null : used / (now.at - before.at) / 10, 100 * vcpu);
    memory.add(now?.memory_current ?? null, memory_mib * MIB);
    before = now;
  });

  const note = h(
    "span.quiet",
    { title: "The VMM's, as the host sees it. 100% is one core." },
    "last 2 min",
  );
  return { element: card("Usage", note, cpu.element, memory.element) };
}
