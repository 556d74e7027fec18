// The fields for generation parameters and a formatter, which the form and the try-out share.

import { h } from "../lib/dom.js";
import { title } from "../lib/format.js";
import { muted, stack } from "./basics.js";
import { field, fieldGrid, input, numberIn, textArea } from "./form.js";

/**
 * @typedef {object} Parameter
 * @property {Exclude<keyof api.GenerationParams, "stopping_words" | "chat_template_kwargs">} name
 * @property {number} fallback The platform's default
 * @property {true} [isWhole]
 * @property {"never" | "if set"} [toEndpoint] When it is sent to an endpoint, if not always
 */

/** @type {Parameter[]} */
const PARAMETERS = [
  { name: "temperature", fallback: 1 },
  { name: "top_p", fallback: 1, toEndpoint: "if set" },
  { name: "top_k", fallback: 40, isWhole: true, toEndpoint: "if set" },
  { name: "min_p", fallback: 0, toEndpoint: "if set" },
  { name: "presence_penalty", fallback: 0, toEndpoint: "if set" },
  { name: "frequency_penalty", fallback: 0, toEndpoint: "if set" },
  { name: "repetition_penalty", fallback: 1, toEndpoint: "if set" },
  { name: "best_of", fallback: 8, isWhole: true, toEndpoint: "never" },
  { name: "max_input_tokens", fallback: 1024, isWhole: true },
  { name: "max_output_tokens", fallback: 64, isWhole: true },
  { name: "thinking_token_budget", fallback: 1024, isWhole: true },
  { name: "truncation_step", fallback: 1, isWhole: true, toEndpoint: "never" },
];

/** @type {[name: Exclude<keyof api.Formatter, "truncate_by_message">, start: string][]} */
const TEMPLATES = [
  ["memory_template", "{bot_name}'s Persona: {memory}\n####\n"],
  ["prompt_template", "{prompt}\n<START>\n"],
  ["bot_template", "{bot_name}: {message}\n"],
  ["user_template", "{user_name}: {message}\n"],
  ["response_template", "{bot_name}:"],
];

// A newline at the end of a template matters, so it has to be visible.
/** @type {Record<string, string>} */
const ESCAPES = { "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const UNESCAPES = Object.fromEntries(Object.entries(ESCAPES).map((pair) => pair.reverse()));
const escaped = (/** @type {string} */ text) => text.replace(/[\\\n\r\t]/g, (it) => ESCAPES[it]);
const unescaped = (/** @type {string} */ text) => text.replace(/\\[\\nrt]/g, (it) => UNESCAPES[it]);

/** @type {(control: HTMLInputElement, problems: string[]) => Record<string, any> | null} */
function objectIn({ name, value }, problems) {
  if (!value.trim()) return null;
  try {
    const parsed = JSON.parse(value);
    if (parsed && typeof parsed === "object" && !Array.isArray(parsed)) return parsed;
  } catch {
    // Invalid JSON gets the same message as JSON that is not an object.
  }
  problems.push(`${name}: must be a JSON object`);
  return null;
}

/**
 * An empty field stands for the default that it shows in grey.
 * @param {api.Submission | null} earlier Its settings fill the fields
 * @param {{ overrides?: boolean, endpoint?: boolean }} [use] Set `overrides` for a chat request, which can override the submission's
 *   settings but not unset them. Defaults are then sent explicitly, and a formatter cannot be turned off
 */
export function settingsFields(earlier, { overrides = false, endpoint = !!earlier?.spec?.endpoint } = {}) {
  const { generation_params: params, formatter } = earlier?.spec ?? {};
  const shown = PARAMETERS.filter((it) => !(endpoint && it.toEndpoint === "never"));
  const mustBeSpelledOut = (/** @type {Parameter} */ { name }) => overrides && params?.[name] != null;
  const numbers = shown.map((it) => {
    const placeholder = endpoint && it.toEndpoint && !mustBeSpelledOut(it) ? "Its own" : it.fallback;
    return input(it.name, params?.[it.name], { placeholder, inputmode: it.isWhole && "numeric" });
  });

  let context = earlier?.model_info?.context_tokens;
  /** Lowers the default of `max_input_tokens` to what the model's context leaves after the output. */
  const fitInput = (tokens = context) => {
    const [limit, output] = ["max_input_tokens", "max_output_tokens"].map((name) =>
      shown.findIndex((it) => it.name === name),
    );
    const room = ((context = tokens) ?? Infinity) - Number(numbers[output].value || numbers[output].placeholder);
    numbers[limit].placeholder = String(room >= 1 ? Math.min(room, shown[limit].fallback) : shown[limit].fallback);
  };
  for (const it of numbers) it.addEventListener("input", () => fitInput());
  fitInput();

  const words = textArea("stopping_words", params?.stopping_words?.words.map(escaped).join("\n"), { class: "code" });
  const kwargs = input(
    "chat_template_kwargs",
    params?.chat_template_kwargs && JSON.stringify(params.chat_template_kwargs),
    { class: "code" },
  );
  const templates = TEMPLATES.map(([name, start]) =>
    input(name, escaped(formatter?.[name] ?? start), { class: "code" }),
  );
  const byMessage = input("truncate_by_message", null, {
    type: "checkbox",
    checked: formatter?.truncate_by_message ?? true,
  });
  const isOn = input("formatter", null, { type: "checkbox", checked: !!formatter, disabled: overrides && !!formatter });
  // A formatter that is stored without its stopping words has the default ones.
  if (formatter && !params?.stopping_words) words.value = "\\n";
  const own = h(
    "div",
    { class: "stack", hidden: !formatter },
    muted("Write a newline as \\n. An empty template renders nothing."),
    templates.map((it) => field(title(it.name), it)),
    field("Cut a long conversation by whole messages", byMessage),
  );
  isOn.addEventListener("input", () => {
    own.hidden = !isOn.checked;
    const [before, after] = isOn.checked ? ["", "\\n"] : ["\\n", ""];
    if (words.value === before) words.value = after;
  });

  /** @type {(problems: string[]) => api.Given<api.ChatSettings>} */
  const read = (problems) => {
    const values = numbers.map((it, index) => {
      const fallback = mustBeSpelledOut(shown[index]) ? Number(it.placeholder) : null;
      return [it.name, numberIn(it, problems) ?? fallback];
    });
    const isDefault = !words.value && !isOn.checked && !overrides;
    const stopping_words = isDefault ? null : { words: words.value.split("\n").filter(Boolean).map(unescaped) };
    const texts = Object.fromEntries(templates.map((it) => [it.name, unescaped(it.value)]));
    return {
      generation_params: {
        ...Object.fromEntries(values),
        stopping_words,
        chat_template_kwargs: objectIn(kwargs, problems),
      },
      formatter: isOn.checked ? { ...texts, truncate_by_message: byMessage.checked } : null,
    };
  };
  return {
    parameters: stack(
      fieldGrid(numbers.map((it) => field(title(it.name), it))),
      field("Stopping words", words, "One on each line. Write a newline as \\n."),
      field("Chat template kwargs", kwargs, 'As JSON, such as {"enable_thinking": true}.'),
    ),
    formatter: stack(field("Use a formatter, not the model's chat template", isOn), own),
    read,
    fitInput,
  };
}
