import { allPages } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, card, emptyState, heading, linkTo } from "../parts/basics.js";
import { live } from "../parts/live.js";
import { table } from "../parts/table.js";

/** @type {(campaigns: api.Campaign[]) => Node} */
function draw(campaigns) {
  if (!campaigns.length) {
    return emptyState("No campaigns yet", [
      "An admin begins one with ",
      h("code", {}, "gauntlet campaign create FILE"),
      ".",
    ]);
  }
  const rows = table("Campaigns", campaigns.toReversed(), [
    { title: "Campaign", cell: (it) => linkTo("campaigns", it.id) },
    { title: "Status", cell: (it) => badge(it.status) },
    { title: "Engine", kind: "prose", cell: (it) => it.spec?.engine?.repository },
    { title: "Model", kind: "prose", cell: (it) => it.spec?.model },
    { title: "Created", cell: (it) => format.time(it.create_time) },
  ]);
  return card("All campaigns", rows);
}

/** @type {import("../main.js").Page} */
export default async function campaigns() {
  const read = () => allPages("CampaignService/ListCampaigns", {});
  const view = await live(read, (pages) => draw(pages.flatMap((page) => page.campaigns)));
  return [heading("Campaigns", { below: "Patches to an inference engine, raced against its baseline." }), view.element];
}
