import { call, may, mayChange } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import {
  card,
  columns,
  emptyState,
  fold,
  heading,
  link,
  linkTo,
  loading,
  muted,
  stack,
  verbatim,
  warning,
} from "../parts/basics.js";
import { settingsFields } from "../parts/chat-settings.js";
import { announcedDraft } from "../parts/drafts.js";
import { Errors } from "../parts/errors.js";
import { field, fieldGrid, form, input, numberIn, select, textArea } from "../parts/form.js";
import { personaFields } from "../parts/persona.js";
import { preview, submit } from "../parts/submitting.js";

const TYPING_PAUSE_MS = 400;
const PROFILES = {
  "": "Default",
  int8: "int8",
  int4: "int4",
  fp8: "fp8",
  auto: "Smallest that passes",
  none: "None",
};
const ENGINES = { "": "Default (native)", native: "native", vllm: "vLLM" };
const MERGING = { "": "Only if it must be", true: "Always", false: "Never" };
const SAMPLE_TURNS = [
  { isBot: false, message: "Good morning!" },
  { isBot: true, message: "Morning. You are up early." },
];

/** @type {import("../main.js").Page} */
export default async function submitPage({ query, platform }) {
  const earlier_id = query.get("from") ?? "";
  const found = earlier_id ? await call("IntakeService/GetSubmission", { id: earlier_id }) : null;
  const earlier = found?.spec ?? null;
  if (found && !mayChange(platform, found)) {
    const why = `Only ${earlier?.developer} or an admin can resubmit it.`;
    return [heading("Resubmit"), emptyState("It is not yours", why, linkTo("submissions", earlier_id))];
  }
  const isEndpoint = earlier ? !!earlier.endpoint : query.has("endpoint");
  const [errors, settings] = [new Errors(), settingsFields(found, { endpoint: isEndpoint })];
  const persona = personaFields("The bot is a cook on a small ship.");
  const message = textArea("message", "What is for breakfast?");

  const model = input("model", earlier?.model, {
    placeholder: !isEndpoint && "HuggingFaceTB/SmolLM2-135M-Instruct",
    required: true,
  });
  const url = input("url", earlier?.endpoint?.url, { placeholder: "https://api.example.com/v1", required: true });
  const secret = input("key_secret", earlier?.endpoint?.key_secret, { placeholder: "No key" });
  const merge = select("merge_adapter", Object.entries(MERGING), String(earlier?.merge_adapter ?? ""));
  const engine = select("engine", Object.entries(ENGINES), earlier?.engine);
  const gpus = input("gpus", earlier?.gpus, { placeholder: 1, inputmode: "numeric" });
  const base = input("base", earlier?.base, { placeholder: "From the adapter" });
  const tokenizer = input("tokenizer", earlier?.tokenizer, { placeholder: "The model's" });
  const name = input("name", earlier?.name, { placeholder: "From the model" });
  const developer = input("developer", earlier?.developer, { placeholder: "anonymous" });
  const reward = input("reward_model", earlier?.reward_model ?? query.get("reward_model"), {
    placeholder: "builtin:picker-1",
  });
  const profile = select("quantization", Object.entries(PROFILES), earlier?.quantization);
  const showDefaultProfile = () => (profile.options[0].text = `Default (${engine.value === "vllm" ? "none" : "int8"})`);
  engine.addEventListener("input", showDefaultProfile);
  showDefaultProfile();
  const budget = input("latency_budget_seconds", earlier?.latency_budget_seconds, { placeholder: 3.7 });
  const replicas = input("max_replicas", earlier?.max_replicas, { placeholder: 1, inputmode: "numeric" });

  const texts = [name, may(platform, "admin") ? developer : [], isEndpoint ? [] : [reward, profile, engine]].flat();
  const parts = isEndpoint ? [model] : [model, base, tokenizer];
  /**
   * These fields are previewed only when they lose the focus, so that a half-typed name is not looked up on the hub.
   */
  const sources = [...parts, reward, url];
  const isUnchanged = (/** @type {HTMLInputElement} */ it) => !!earlier && it.value.trim() === Object(earlier)[it.name];

  /** @returns {import("../parts/submitting.js").Draft} */
  const readDraft = () => {
    /** @type {string[]} */
    const problems = [];
    const spec = {
      ...textsOf([...parts, ...texts]),
      ...Object.fromEntries([budget, replicas, gpus].map((it) => [it.name, numberIn(it, problems)])),
      ...(isEndpoint ? { endpoint: textsOf([url, secret]) } : { merge_adapter: JSON.parse(merge.value || "null") }),
      ...settings.read(problems),
      // Unchanged model fields are left out, since sending the model again would move it to its latest commit.
      ...(isUnchanged(model) && Object.fromEntries(parts.filter(isUnchanged).map((it) => [it.name, undefined]))),
    };
    const conversation = persona.read([...SAMPLE_TURNS, { isBot: false, message: message.value }]);
    return { spec, problems, earlier: found, conversation };
  };

  const result = h("div", { class: "stack", "aria-live": "polite" });
  let [previews, typing, isOutdated] = [0, 0, false];
  const dropPreview = () => {
    clearTimeout(typing);
    return ++previews;
  };
  const showPreview = async () => {
    const own = dropPreview();
    isOutdated = false;
    if (!model.value.trim()) return fill(result, emptyState("Name a model", "What it would read then appears here."));
    if (!result.querySelector("pre")) fill(result, loading());
    try {
      const made = await preview(readDraft());
      if (own !== previews) return;
      errors.clear();
      settings.fitInput(made?.model_info?.context_tokens);
      fill(result, made ? rendered(made) : muted("An endpoint makes its model's input itself."));
    } catch (error) {
      if (own !== previews) return;
      errors.show(error);
      fill(result, noPreview());
    }
  };

  const oninput = (/** @type {Event} */ { target }) => {
    dropPreview();
    isOutdated = true;
    if (!sources.some((it) => it === target)) typing = setTimeout(showPreview, TYPING_PAUSE_MS);
    else fill(result, emptyState("Name a model", "The preview comes when you leave that field."));
  };
  for (const it of sources) it.addEventListener("blur", () => isOutdated && showPreview());

  const send = async () => {
    // Cancel any pending preview, since its result would clear this attempt's errors.
    dropPreview();
    await submit(readDraft()).catch((error) => {
      if (isOutdated || result.querySelector(".loading")) fill(result, noPreview());
      throw error;
    });
    draft.forget();
  };

  const fields = stack(
    card(
      "Model",
      isEndpoint
        ? [
            field("URL", url, "An OpenAI-compatible server, at a host that the operator allows."),
            field("Model", model, "Its name at that server."),
            field("Key secret", secret, "The name of the secret that holds its API key, never the key itself."),
          ]
        : [
            field("Model", model, "A model or an adapter: a Hugging Face repo, or a folder on the platform's machine."),
            fieldGrid(field("Base", base), field("Tokenizer", tokenizer), field("Merge an adapter", merge)),
          ],
      fieldGrid(field("Name", name), may(platform, "admin") && field("Developer", developer)),
      !isEndpoint && [
        fieldGrid(field("Quantization", profile), field("Engine", engine), field("GPUs for each replica", gpus)),
        field("Reward model", reward, "It picks the best of the candidate replies."),
      ],
      fieldGrid(field("Latency budget, s", budget), field("Most replicas", replicas)),
    ),
    card("Generation", settings.parameters),
    !isEndpoint && card("Formatter", settings.formatter),
    h("div", { class: "actions" }, h("button", { class: "primary" }, earlier ? "Resubmit" : "Submit")),
    // Errors go below the button, or one from a preview would move the button from under the pointer.
    errors.element,
  );
  const sample = fold("sample", "Edit the sample conversation", stack(persona.element, field("Last message", message)));
  const side = h("div", { class: "sticky" }, card("What the model will read", result, sample));
  // The sample is outside the form, so that Enter in it submits nothing.
  const body = h(
    "div",
    { oninput },
    columns(
      form(() => errors.attempt(send), {}, fields),
      side,
    ),
  );
  const draft = announcedDraft(body, platform);
  showPreview();
  return [top(earlier_id, isEndpoint), draft.notice, body];
}

/** @type {(earlier_id: string, isEndpoint: boolean) => Node} */
function top(earlier_id, isEndpoint) {
  if (earlier_id) {
    return heading("Resubmit", {
      below: ["The next version of ", linkTo("submissions", earlier_id), ", which stays as it is."],
    });
  }
  return isEndpoint
    ? heading("Submit an endpoint", {
        below: "Another server's model is stress-tested and ranked beside the rest.",
        actions: link("/submit", "Submit a model or an adapter", { class: "button" }),
      })
    : heading("Submit a model", {
        below: "It is validated, quantized, deployed, stress-tested and ranked.",
        actions: link("/submit?endpoint", "Submit an endpoint", { class: "button" }),
      });
}

/** @type {(controls: import("../parts/form.js").Control[]) => {}} */
const textsOf = (controls) => Object.fromEntries(controls.map((it) => [it.name, it.value.trim() || null]));

const noPreview = () => emptyState("No preview", "Mend the error in the form, and it comes back.");

/** @type {(preview: api.SubmissionPreview) => import("../lib/dom.js").Content} */
function rendered({ model_input, input_tokens, chat_settings, model_info, warnings }) {
  const summary = [
    `${input_tokens} of ${format.counted(chat_settings?.generation_params?.max_input_tokens ?? 0, "token")}`,
    chat_settings?.formatter ? "by the formatter" : "by its chat template",
  ];
  return [
    verbatim("The model's input", model_input),
    muted(`${summary.join(", ")}. ${model_info?.architecture}, ${format.count(model_info?.parameters)} parameters.`),
    warnings.map(warning),
  ];
}
