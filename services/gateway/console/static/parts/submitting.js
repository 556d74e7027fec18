// Sends a form's spec, as a new submission or as the next version of one.

import { ApiError, call, requestId } from "../lib/api.js";
import { pathOf } from "./basics.js";
import { refusal } from "./errors.js";

/**
 * @typedef {object} Draft
 * @property {api.Given<api.SubmissionSpec>} spec Only the fields that the form shows. An empty one is null
 * @property {string[]} problems Of the fields that could not be read, which `spec` has as empty
 * @property {api.Submission | null} earlier Its other fields carry over
 * @property {api.Given<api.ChatRequest>} [conversation]
 */

/**
 * Lists the fields that the user emptied. The server keeps an omitted field, so these must be reset by name.
 * @type {(shown: Record<string, any>, earlier: Record<string, any> | null | undefined, parent?: string) => string[]}
 */
const emptied = (shown, earlier, parent = "") =>
  Object.entries(shown).flatMap(([name, value]) => {
    if (name === "generation_params" || name === "endpoint") return emptied(value, earlier?.[name], `${name}.`);
    // The server merges template variables into the earlier ones. The form shows them all, so reset them first.
    if (name === "chat_template_kwargs") return earlier?.[name] ? [parent + name] : [];
    return value === null && (earlier?.[name] ?? "") !== "" ? [parent + name] : [];
  });

/**
 * Previews a draft. On failure, the error has both the form's own problems and the server's.
 * @type {(draft: Draft) => Promise<api.SubmissionPreview | null>} An endpoint has no preview
 */
export async function preview({ spec, problems, earlier, conversation }) {
  const request = { spec, earlier_id: earlier?.id, reset_fields: emptied(spec, earlier?.spec), conversation };
  const made = await call("IntakeService/PreviewSubmission", request).catch((error) => {
    const isRefusal = error instanceof ApiError && error.status === 400;
    if (isRefusal && (spec.endpoint || earlier?.spec?.endpoint) && !error.field) return null;
    if (!problems.length) throw error;
    throw refusal(isRefusal ? [...problems, error.message] : problems);
  });
  if (problems.length) throw refusal(problems);
  return made;
}

/** Request ids, keyed by the spec that was sent, so that sending the same form twice creates one submission. */
const requestIds = new Map();

/**
 * Submits a draft, and opens the new submission's page.
 * @type {(draft: Draft, cause?: string) => Promise<void>}
 */
export async function submit(draft, cause) {
  const { spec, earlier } = draft;
  // Preview first, so that a bad model leaves no failed record. If the hub is merely down, the pipeline retries.
  await preview(draft).catch((error) => {
    if (error instanceof ApiError && error.status === 400) throw error;
  });
  const sent = JSON.stringify(spec);
  const request_id = requestIds.get(sent) ?? requestId();
  requestIds.set(sent, request_id);
  const reset_fields = emptied(spec, earlier?.spec);
  const made = await (earlier
    ? call("IntakeService/ResubmitSubmission", { id: earlier.id, changes: spec, reset_fields, request_id, cause })
    : call("IntakeService/CreateSubmission", { spec, request_id }));
  location.assign(`/console${pathOf("submissions", made.id)}`);
}
