import { ApiError, call, may, mayChange, requestId } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import {
  card,
  columns,
  emptyState,
  fold,
  heading,
  linkTo,
  loading,
  muted,
  pathOf,
  stack,
  verbatim,
  warning,
} from "../parts/basics.js";
import { personaFields, settingsFields } from "../parts/chat-settings.js";
import { Errors, field, fieldGrid, form, input, numberIn, select, textArea } from "../parts/form.js";

const TYPING_PAUSE_MS = 400;
const PROFILES = {
  "": "Default (int8)",
  int8: "int8",
  int4: "int4",
  fp8: "fp8",
  auto: "Smallest that passes",
  none: "None",
};
const SAMPLE_TURNS = [
  { isBot: false, message: "Good morning!" },
  { isBot: true, message: "Morning. You are up early." },
];

/** @type {import("../main.js").Page} */
export default async function submit({ query, platform }) {
  const earlier_id = query.get("from") ?? "";
  const found = earlier_id ? await call("IntakeService/GetSubmission", { id: earlier_id }) : null;
  const earlier = found?.spec ?? null;
  if (found && !mayChange(platform, found)) {
    const why = `Only ${earlier?.developer} or an admin can resubmit it.`;
    return [heading("Resubmit"), emptyState("It is not yours", why, linkTo("submissions", earlier_id))];
  }
  const [errors, settings] = [new Errors(), settingsFields(earlier)];
  const persona = personaFields("The bot is a cook on a small ship.");
  const message = textArea("message", "What is for breakfast?");

  const model = input("model", earlier?.model, { placeholder: "HuggingFaceTB/SmolLM2-135M-Instruct", required: true });
  const name = input("name", earlier?.name, { placeholder: "From the model" });
  const developer = input("developer", earlier?.developer, { placeholder: "anonymous" });
  const reward = input("reward_model", earlier?.reward_model, { placeholder: "builtin:picker-1" });
  const profile = select("quantization", Object.entries(PROFILES), earlier?.quantization);
  const budget = input("latency_budget_seconds", earlier?.latency_budget_seconds, { placeholder: 3.7 });
  const replicas = input("max_replicas", earlier?.max_replicas, { placeholder: 1, inputmode: "numeric" });

  /** @returns {api.Given<api.SubmissionSpec>} */
  const readSpec = () => ({
    // Naming the same model again would move it to its latest commit.
    model: model.value === earlier?.model ? "" : model.value.trim(),
    ...Object.fromEntries([name, developer, reward, profile].map((it) => [it.name, it.value.trim()])),
    ...Object.fromEntries([budget, replicas].map((it) => [it.name, numberIn(it)])),
    ...settings.read(),
  });

  const result = h("div", { class: "stack", "aria-live": "polite" });
  let [previews, typing] = [0, 0];
  /** @type {() => Promise<unknown>} Its error, if it had one */
  const preview = async () => {
    const own = ++previews;
    if (!model.value.trim()) return fill(result, emptyState("Name a model", "What it would read then appears here."));
    if (earlier?.endpoint) return fill(result, muted("An endpoint makes its model's input itself."));
    if (!result.querySelector("pre")) fill(result, loading());
    try {
      const conversation = persona.read([...SAMPLE_TURNS, { isBot: false, message: message.value }]);
      const made = await call("IntakeService/PreviewSubmission", { spec: readSpec(), earlier_id, conversation });
      if (own !== previews) return;
      errors.clear();
      fill(result, rendered(made));
    } catch (error) {
      if (own !== previews) return;
      errors.show(error);
      fill(result, emptyState("No preview", "Mend the error in the form, and it comes back."));
      return error;
    }
  };

  // The same form sent twice makes one submission.
  let request_id = requestId();
  const oninput = (/** @type {Event} */ { target }) => {
    request_id = requestId();
    clearTimeout(typing);
    // Half a name must not be looked up on the hub.
    if (target === model) fill(result, emptyState("Name a model", "The preview comes when you leave that field."));
    else typing = setTimeout(preview, TYPING_PAUSE_MS);
  };
  model.addEventListener("blur", () => result.querySelector("pre") || preview());

  const send = async () => {
    clearTimeout(typing);
    // A model that cannot be served would leave a failed record. If the hub is merely down, the pipeline retries.
    const fault = await preview();
    if (fault instanceof ApiError && fault.status === 400) throw fault;
    const made = await (earlier
      ? call("IntakeService/ResubmitSubmission", { id: earlier_id, changes: readSpec(), request_id })
      : call("IntakeService/CreateSubmission", { spec: readSpec(), request_id }));
    location.assign(`/console${pathOf("submissions", made.id)}`);
  };

  const fields = stack(
    card(
      "Model",
      field("Model", model, "A Hugging Face repo as org/name, or a folder on the platform's machine."),
      fieldGrid(
        field("Name", name),
        may(platform, "admin") && field("Developer", developer),
        !earlier?.endpoint && field("Quantization", profile),
      ),
      !earlier?.endpoint && field("Reward model", reward, "It picks the best of the candidate replies."),
      fieldGrid(field("Latency budget, s", budget), field("Most replicas", replicas)),
    ),
    card("Generation", settings.parameters),
    !earlier?.endpoint && card("Formatter", settings.formatter),
    errors.element,
    h("div", { class: "actions" }, h("button", { class: "primary" }, earlier ? "Resubmit" : "Submit")),
  );
  const sample = fold("sample", "Edit the sample conversation", stack(persona.element, field("Last message", message)));
  const side = h("div", { class: "sticky" }, card("What the model will read", result, sample));
  preview();
  return [
    earlier
      ? heading("Resubmit", {
          below: ["The next version of ", linkTo("submissions", earlier_id), ", which stays as it is."],
        })
      : heading("Submit a model", { below: "It is validated, quantized, deployed, stress-tested and ranked." }),
    form(() => errors.attempt(send), { oninput }, columns(fields, side)),
  ];
}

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
