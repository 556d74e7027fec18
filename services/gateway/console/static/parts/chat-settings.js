// The fields for generation parameters, a formatter and a persona, which several pages share.

import { h } from "../lib/dom.js";
import { title } from "../lib/format.js";
import { muted, stack } from "./basics.js";
import { field, fieldGrid, input, numberIn, textArea } from "./form.js";

/** @type {[name: Exclude<keyof api.GenerationParams, "stopping_words">, label: string, fallback: number, isWhole?: true][]} */
const PARAMETERS = [
  ["temperature", "Temperature", 1],
  ["top_p", "Top p", 1],
  ["top_k", "Top k", 40, true],
  ["min_p", "Min p", 0],
  ["presence_penalty", "Presence penalty", 0],
  ["frequency_penalty", "Frequency penalty", 0],
  ["best_of", "Best of", 8, true],
  ["max_input_tokens", "Max input tokens", 1024, true],
  ["max_output_tokens", "Max output tokens", 64, true],
  ["truncation_step", "Truncation step", 1, true],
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

/**
 * @param {api.SubmissionSpec | null} earlier Its settings fill the fields
 * @returns {{ parameters: HTMLElement, formatter: HTMLElement, read: () => api.Given<api.ChatSettings> }}
 */
export function settingsFields(earlier) {
  const { generation_params: params, formatter } = earlier ?? {};
  const numbers = PARAMETERS.map(([name, , fallback, isWhole]) =>
    input(name, params?.[name], { placeholder: params?.[name] ?? fallback, inputmode: isWhole && "numeric" }),
  );
  const words = textArea("stopping_words", params?.stopping_words?.words.map(escaped).join("\n"), { class: "code" });
  const templates = TEMPLATES.map(([name, start]) =>
    input(name, escaped(formatter?.[name] ?? start), { class: "code" }),
  );
  const byMessage = input("truncate_by_message", null, {
    type: "checkbox",
    checked: formatter?.truncate_by_message ?? true,
  });
  // The API can replace a submission's formatter, but not take it away.
  const isOn = input("formatter", null, { type: "checkbox", checked: !!formatter, disabled: !!formatter });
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

  const read = () => {
    const isDefault = !words.value && !earlier && !isOn.checked;
    const stopping_words = isDefault ? null : { words: words.value.split("\n").filter(Boolean).map(unescaped) };
    const texts = Object.fromEntries(templates.map((it) => [it.name, unescaped(it.value)]));
    return {
      generation_params: { ...Object.fromEntries(numbers.map((it) => [it.name, numberIn(it)])), stopping_words },
      formatter: isOn.checked ? { ...texts, truncate_by_message: byMessage.checked } : null,
    };
  };
  return {
    parameters: stack(
      fieldGrid(numbers.map((it, index) => field(PARAMETERS[index][1], it))),
      field("Stopping words", words, "One on each line. Write a newline as \\n."),
    ),
    formatter: stack(field("Use a formatter, not the model's chat template", isOn), own),
    read,
  };
}

/**
 * @typedef {{ isBot: boolean, message: string }} Turn
 * @param {string} [persona]
 * @returns {{ element: HTMLElement, read: (turns: Turn[]) => api.Given<api.ChatRequest> }}
 */
export function personaFields(persona) {
  const [bot, user] = [input("bot_name", "", { placeholder: "Bot" }), input("user_name", "", { placeholder: "User" })];
  const [memory, prompt] = [textArea("memory", persona), textArea("prompt")];
  return {
    element: stack(
      fieldGrid(field("Bot's name", bot), field("User's name", user)),
      field("Persona", memory),
      field("Opening scene", prompt),
    ),
    read(turns) {
      const [bot_name, user_name] = [bot, user].map((it) => it.value.trim() || it.placeholder);
      const chat_history = turns.map(({ isBot, message }) => ({ sender: isBot ? bot_name : user_name, message }));
      return { bot_name, user_name, memory: memory.value, prompt: prompt.value, chat_history };
    },
  };
}
