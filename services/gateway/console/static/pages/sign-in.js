import { call, key } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { card, heading, notice } from "../parts/basics.js";
import { Errors, field, form, input } from "../parts/form.js";

/** @type {(refusal: Error) => import("../lib/dom.js").Content} */
export default function signIn(refusal) {
  const [errors, secret] = [new Errors(), input("key", "", { type: "password", autofocus: true })];
  const hint = [
    "An admin makes one with ",
    h("code", {}, "gauntlet keys create"),
    ". This browser keeps it until you sign out.",
  ];
  const lapsed = key.get() && notice("warn", `You were signed out: ${refusal.message}.`);
  key.forget();

  const tryKey = async () => {
    // A header can hold nothing else.
    if (!/^[ -~]+$/.test(secret.value.trim())) throw new Error("That is not an API key.");
    key.set(secret.value.trim());
    await call("AccessService/GetPlatformInfo", {}).catch((error) => {
      key.forget();
      throw error;
    });
    location.reload();
  };
  const fields = [lapsed, field("API key", secret, hint), errors.element, h("button", { class: "primary" }, "Sign in")];
  const body = card("This platform needs a key", fields);
  return [heading("Sign in"), form(() => errors.attempt(tryKey), { class: "narrow" }, body)];
}
